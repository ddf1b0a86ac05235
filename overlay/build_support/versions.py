"""Names the torch that a built overlay needs, in the wheel's version and in its requirements."""

import importlib.metadata
import re
from collections.abc import Mapping


class Provider:
    """A dynamic-metadata plugin for scikit-build-core, which pyproject.toml names."""

    def build_state(self, state: str) -> None:
        self._is_sdist = state == "sdist"

    def dynamic_metadata(
        self, settings: Mapping[str, str], project: Mapping[str, object]
    ) -> dict[str, str | list[str]]:
        release = settings["release"]
        torch = next(iter(importlib.metadata.distributions(name="torch")), None)
        # An sdist serves any torch. And pip would install a second torch beside one that it does
        # not know of, such as a source tree on PYTHONPATH.
        if self._is_sdist or torch is None:
            return {"version": release, "dependencies": []}
        label = re.sub(r"[^0-9a-z]+", ".", torch.version.lower())
        return {"version": f"{release}+torch{label}", "dependencies": [f"torch=={torch.version}"]}

    def dynamic_wheel(self, settings: Mapping[str, str]) -> dict[str, bool]:
        """Tells installers that an sdist's requirements are not those of its wheel."""
        return {"dependencies": True}
