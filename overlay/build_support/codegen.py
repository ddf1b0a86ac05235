"""Generates what PyTorch's own build would, with the torchgen of the installed torch.

usage: codegen.py OUT
"""

import json
import re
import runpy
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torchgen
import yaml
from torchgen import gen
from torchgen.api.autograd import DifferentiabilityInfo, match_differentiability_info
from torchgen.dest import compute_native_function_declaration
from torchgen.gen_vmap_plumbing import gen_all_vmap_plumbing
from torchgen.model import BackendIndex, DispatchKey, FunctionSchema, NativeFunction
from torchgen.packaged.autograd import gen_variable_type
from torchgen.packaged.autograd.load_derivatives import load_derivatives
from torchgen.utils import Target
from torchgen.yaml_utils import YamlLoader

import nodes
import stand_ins

ROOT = Path(__file__).resolve().parents[2]
PACKAGED = Path(torchgen.__file__).parent / "packaged"
TAGS = str(PACKAGED / "ATen/native/tags.yaml")
# The package cannot be imported before it is built.
PACKAGE = ROOT / "overlay/torch_batchrules"
identity = SimpleNamespace(**runpy.run_path(str(PACKAGE / "_identity.py")))
releases = SimpleNamespace(**runpy.run_path(str(PACKAGE / "_releases/__init__.py")))
#: An entry of native_functions.yaml or of derivatives.yaml.
Entry = dict[str, Any]
#: The parsed formulas, by operator and then by dispatch key.
Formulas = dict[FunctionSchema, dict[str, DifferentiabilityInfo]]


def write(path: Path, text: str) -> None:
    """Writes the file only if it differs, so that nothing is recompiled needlessly."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def lines(items: Iterable[str | None]) -> str:
    return "\n".join(item for item in items if item)


def entries(path: Path, key: str) -> dict[str, Entry]:
    """Reads a YAML file, and returns its entries by the operator whose schema is under `key`."""
    return {entry[key].split("(")[0]: entry for entry in yaml.load(path.read_text(), YamlLoader)}


def describe_torch(out: Path) -> None:
    """Records the installed torch, for CMake and for the check at import."""
    if notice := releases.untested_notice():
        print(notice, file=sys.stderr)
    write(out / "built_for.json", json.dumps(identity.running_torch()))
    settings = releases.build_settings() | {"IS_PATCHED": identity.is_patched()}
    write(out / "torch.cmake", lines(f'set(TORCH_{k} "{v}")' for k, v in settings.items()))


def stage_headers(out: Path) -> None:
    """Makes each header includable under its upstream path."""
    folders = tomllib.loads((ROOT / "patches/manifest.toml").read_text("utf-8-sig"))["folders"]
    for folder, upstream in folders.items():
        for header in (ROOT / folder).rglob("*.h"):
            staged = Path(upstream.removeprefix("aten/src/")) / header.relative_to(ROOT / folder)
            write(out / "include" / staged, f'#include "{header}"\n')


def generate_operators(
    out: Path, new: list[NativeFunction], backends: dict[DispatchKey, BackendIndex]
) -> None:
    """Writes the C++ functions, the vmap plumbing and the registrations of our new operators."""
    kernels = [
        (str(key), f, index) for key, index in backends.items() for f in new if index.has_kernel(f)
    ]
    declarations = dict.fromkeys(
        d for _, f, index in kernels for d in compute_native_function_declaration(f, index)
    )
    write(
        out / "operators.h",
        f"""#pragma once
#include <ATen/core/Tensor.h>
namespace at::_ops {{ {lines(map(gen.ComputeOperators(Target.DECLARATION, []), new))} }}
namespace at {{ {lines(map(gen.ComputeFunction(), new))} }}
namespace at::redispatch {{ {lines(map(gen.ComputeRedispatchFunction(), new))} }}
namespace at::native {{ {lines(declarations)} }}
""",
    )
    write(out / "plumbing.h", gen_all_vmap_plumbing(new))
    registrations = lines(
        f'TORCH_LIBRARY_IMPL(aten, {key}, m) {{ m.impl("{f.func.name}", '
        f"TORCH_FN(at::native::{index.get_kernel(f).kernel})); }}"
        for key, f, index in kernels
    )
    write(
        out / "operators.cpp",
        f"""namespace at::_ops {{ {lines(map(gen.ComputeOperators(Target.DEFINITION, []), new))} }}
void torch_batchrules::define_operators(torch::Library& m) {{
{lines(f"m.def({json.dumps(str(f.func))});" for f in new)}
}}
{registrations}
""",
    )


def unconditional(entry: Entry) -> Entry:
    """Keeps only our branch of each conditional formula. The node itself tests the condition."""
    return {
        key: match[2] if (match := nodes.CONDITIONAL.fullmatch(str(value))) else value
        for key, value in entry.items()
    }


def load(path: Path, definitions: Iterable[Entry], native: Path) -> Formulas:
    """Parses formulas with torchgen, which reads them only from a file."""
    write(path, yaml.safe_dump(list(definitions), sort_keys=False))
    infos, _ = load_derivatives(str(path), str(native), TAGS)
    return dict(infos)


def load_formulas(
    out: Path, ours: dict[str, Entry], stock: dict[str, Entry], native: Path
) -> tuple[Formulas, list[nodes.Node]]:
    """Returns stock's formulas with ours merged in, and the nodes whose backward we change."""

    # Nodes are numbered among an operator's overloads, so all are loaded, in stock's order.
    def family(name: str) -> str:
        return name.split(".")[0].replace("_", "")

    families = set(map(family, ours))
    related = {name: entry for name, entry in stock.items() if family(name) in families}
    merged = related | {
        name: stock[name] | unconditional(entry) if name in stock else entry
        for name, entry in ours.items()
    }
    before = load(out / "stock_derivatives.yaml", related.values(), native)
    infos = load(out / "derivatives.yaml", merged.values(), native)
    changed = []
    for schema, by_key in infos.items():
        info, entry = by_key["Default"], ours.get(str(by_key["Default"].func.func.name), {})
        # An entry that changes only forward formulas keeps the Node that libtorch already has.
        if any(", ".join(d.var_names) in entry for d in info.derivatives):
            base = before[schema]["Default"] if schema in before else None
            if base:
                info = by_key["Default"] = nodes.saving_what_stock_does(info, base)
            conditions = [
                m[1] for v in entry.values() if (m := nodes.CONDITIONAL.fullmatch(str(v)))
            ]
            changed.append(nodes.Node(info, base, next(iter(conditions), None)))
    return infos, changed


def generate_autograd(
    out: Path, functions: list[NativeFunction], new_names: set[str], native: Path
) -> None:
    """Writes the autograd nodes and kernels of each operator for which we have a formula."""
    stock = entries(PACKAGED / "autograd/derivatives.yaml", "name")
    ours = entries(ROOT / "derivatives/derivatives.yaml", "name")
    for name, entry in entries(ROOT / "overlay/csrc/derivatives.yaml", "name").items():
        ours[name] = ours.get(name, {}) | entry
    newer = entries(PACKAGE / "_releases/derivatives.yaml", "name")
    ours |= {name: entry for name, entry in newer.items() if releases.needs_entry(name, stock)}
    # Releases rename results and add arguments, so the schema is the installed torch's.
    present = {str(f.func.name): {"name": str(f.func)} for f in functions}
    ours = {name: entry | present[name] for name, entry in ours.items() if name in present}
    infos, changed = load_formulas(out, ours, stock, native)
    gen_variable_type.GRADIENT_IMPLEMENTED_FOR_COMPLEX.update(new_names)
    # An in-place operator shares the entry of its functional twin.
    names = ours.keys() | new_names
    signatures = {f.func.signature() for f in functions if str(f.func.name) in ours}
    wanted = [
        f
        for f in functions
        if str(f.func.name) in names
        or (f.func.name.name.inplace and f.func.signature() in signatures)
    ]
    kernels = [
        gen_variable_type.gen_variable_type_func(f)
        for f in match_differentiability_info(wanted, infos)
    ]

    def part(name: str) -> str:
        return lines(text for kernel in kernels for text in kernel[f"{name}_Default"])

    fields = {
        "autograd_function_definitions": nodes.source(changed),
        "type_derived_method_definitions": lines(
            [
                *(f"using generated::overlay::{n.info.op};" for n in changed),
                stand_ins.autograd_kernels(part("type_derived_method_definitions")),
            ]
        ),
        "wrapper_registrations": (
            f"TORCH_LIBRARY_IMPL(aten, Autograd, m) {{ {part('wrapper_registrations')} }}"
        ),
    }
    source = lines(
        [
            "#include <ATen/TensorSubclassLikeUtils.h>",
            "#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>",
            *(f'#include "{header}"' for header in sorted((ROOT / "derivatives").glob("*.h"))),
            '#include "formulas.h"',
            (PACKAGED / "autograd/templates/Functions.cpp").read_text(),
            (PACKAGED / "autograd/templates/VariableType.cpp").read_text(),
        ]
    )
    write(out / "autograd.cpp", re.sub(r"\$\{(\w+)\}", lambda m: fields.get(m[1], ""), source))


def main(out: Path) -> None:
    describe_torch(out)
    if identity.is_patched():
        return
    stage_headers(out)
    fragment = ROOT / "aten_native/native_functions.yaml"
    native = out / "native_functions.yaml"
    stock = (PACKAGED / "ATen/native/native_functions.yaml").read_text()
    write(native, f"{stand_ins.native_functions(stock)}\n{fragment.read_text()}")
    parsed = gen.parse_native_yaml(str(native), TAGS)
    new_names = set(entries(fragment, "func"))
    new = [f for f in parsed.native_functions if str(f.func.name) in new_names]
    generate_operators(out, new, parsed.backend_indices)
    generate_autograd(out, parsed.native_functions, new_names, native)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
