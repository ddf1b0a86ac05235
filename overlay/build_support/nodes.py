"""Generates the C++ of the overlay's autograd nodes.

A node for a stock operator derives from stock's, and saves at least what that does. So stock's
Python type fits it, with its name and its `_saved_*` attributes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchgen.api.autograd import DifferentiabilityInfo, SavedAttribute
from torchgen.packaged.autograd import gen_autograd_functions as templates

#: Matches a formula of the form `condition ? ours : stock's`. The overlay's own entries write just
#: `stock` for the last part. libtorch does not export its formulas, so that case is handed to
#: stock's node. The condition must read no tensor.
CONDITIONAL = re.compile(r"(may_be_differentiated\(\)|.*(?= \? .* : stock$)) \? (.*) : .*")


def _declaration(info: DifferentiabilityInfo) -> str:
    return str(templates.process_function(info, templates.FUNCTION_DECLARATION))


def _joined(
    ours: Sequence[SavedAttribute], stock: Sequence[SavedAttribute]
) -> tuple[SavedAttribute, ...]:
    """Returns what either saves, but not concrete sizes where we save symbolic ones."""
    names = {str(saved.nctype.name).removesuffix("_symint") for saved in ours}
    return (*ours, *(saved for saved in stock if str(saved.nctype.name) not in names))


def saving_what_stock_does(
    info: DifferentiabilityInfo, stock: DifferentiabilityInfo
) -> DifferentiabilityInfo:
    """Returns our entry, changed to save all that stock's does, so that `_saved_*` still works."""
    by_inputs = {d.var_names: d for d in stock.derivatives}
    derivatives = [
        replace(d, saved_inputs=_joined(d.saved_inputs, by_inputs[d.var_names].saved_inputs))
        if d.var_names in by_inputs
        else d
        for d in info.derivatives
    ]
    return replace(
        info,
        derivatives=derivatives,
        all_saved_inputs=_joined(info.all_saved_inputs, stock.all_saved_inputs),
        all_saved_outputs=_joined(info.all_saved_outputs, stock.all_saved_outputs),
    )


@dataclass(frozen=True)
class Node:
    """An autograd node whose backward formulas are ours."""

    info: DifferentiabilityInfo
    #: The entry of stock's node, if it has one.
    stock: DifferentiabilityInfo | None
    #: The condition of its formulas, if they were CONDITIONAL.
    condition: str | None

    def declaration(self) -> str:
        """Returns the struct, which derives from stock's and leaves out the inherited members."""
        text = _declaration(self.info)
        if not self.stock:
            return text
        member = re.compile(r"^ *(?!using)[\w:][^(\n]*;\n", re.M)
        inherited = {line.strip() for line in member.findall(_declaration(self.stock))}
        text = member.sub(lambda m: "" if m[0].strip() in inherited else m[0], text)
        base = f"generated::{self.stock.op}"
        text = re.sub(r": public \w+", f": public {base}", text)
        return re.sub(r"using \w+::\w+;", f"using {base}::{self.stock.op};", text)

    def definition(self) -> str:
        text = str(templates.process_function(self.info, templates.FUNCTION_DEFINITION))
        if not self.condition:
            return text
        head = f"{self.info.op}::apply(variable_list&& grads) {{"
        if head not in text:
            raise RuntimeError(f"torchgen no longer writes `{head}`")
        stock = f"return generated::{self.info.op}::apply(std::move(grads));"
        return text.replace(head, f"{head}\n  if (!({self.condition})) {{ {stock} }}")


def source(nodes: list[Node]) -> str:
    """Returns the nodes' C++, in a namespace of its own, since they keep stock's names."""
    text = "\n".join([*map(Node.declaration, nodes), *map(Node.definition, nodes)])
    rows = "".join(f'{{"{n.info.op}", &typeid({n.info.op})}},\n' for n in nodes if n.stock)
    return f"""namespace overlay {{
{text}
// entry_points.h declares these for the extension module.
struct DerivedNode {{ const char* name; const std::type_info* type; }};
extern "C" C10_EXPORT const DerivedNode* torch_batchrules_derived_nodes() {{
  static const DerivedNode nodes[] = {{{rows}{{nullptr, nullptr}}}};
  return nodes;
}}
}}"""
