#pragma once

// Newer releases' functorch headers include this library, which their wheels do not ship, for two
// inline functions that the overlay never calls. Declarations are enough to parse those.

#include <string>

namespace nlohmann {

struct json {
  json();
  template <typename T>
  explicit json(const T& value);
  static json parse(const std::string& text);
  std::string dump() const;
  template <typename T>
  T get() const;
};

} // namespace nlohmann
