"""The jobs' measurements as four Markdown tables, and as a plot."""

import importlib.metadata
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ..measure import REFERENCE, Report, Reports
from ..report import markdown
from .job import Column, Table
from .tables import TABLES

#: By job.
Results = dict[str, Reports]

_EAGER, _COMPILED = Column("Eager", ("overlay",)), Column("Compiled", ("compiled",))
_OUR_COLUMNS = _EAGER, _COMPILED, Column("Wheel, eager", ("wheel",))
_PACKAGES = "torch-batchrules", "torch", "transformers", "opacus", "jax", "folx", "asdex"
#: The names of the contestants in sentences, where they differ from those of --beside.
_NAMES = {
    REFERENCE: "plain autograd",
    "overlay": "ours in eager",
    "compiled": "ours compiled",
    "batched": "ordinary backward",
    "opacus": "Opacus",
    "stock-compiled": "compiled stock",
    "jax": "JAX",
    "sparse-folx": "sparse folx",
}
#: The names of columns in the title of the compile times.
_COMPILERS = {"Compiled": "ours", "Stock, compiled": "stock"}


def describe_setting(device: str, threads: int, rounds: int, scale: float) -> str:
    """Returns a sentence with the processor, the threads and the versions."""
    models = re.findall(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text())
    processor = models[0] if models else platform.machine()
    machine = f"{threads} thread(s) of {processor} ({torch.backends.cpu.get_cpu_capability()})"
    if device == "cuda":
        machine = f"{torch.cuda.get_device_name()} and {machine}"
    versions = [f"Python {platform.python_version()}"]
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    sizes = "" if scale == 1 else f", at {scale:g} times the stated sizes"
    return f"The best of {rounds} round(s) on {machine}{sizes}, with {', '.join(versions)}."


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 9.95 else f"{value:#.2g}"


def _fastest(reports: Reports, contestants: Sequence[str]) -> str | None:
    timed = [c for c in contestants if "ms" in reports.get(c, {})]
    return min(timed, key=lambda c: min(reports[c]["ms"]), default=None)


def _shown(reports: Reports, column: Column) -> Report:
    """Returns the report of the column's fastest contestant, or of one that has failed."""
    if fastest := _fastest(reports, column.contestants):
        return reports[fastest]
    entered = [reports[c] for c in column.contestants if c in reports]
    return next((r for r in entered if r["absent"] not in ("-", "not installed")), {})


def _cell(report: Report, shows_memory: bool) -> str:
    if "ms" not in report:
        return str(report.get("absent", "-"))
    time, peak = _rounded(min(report["ms"])), report.get("peak_bytes")
    return f"{time} ({max(0, peak) / 1e6:.0f})" if shows_memory and peak is not None else time


def _compile_times(rows: Results, columns: Sequence[Column]) -> Iterator[tuple[str, list[str]]]:
    """Yields one column with the compile times of all that compile, if any does."""
    seconds = {
        column: [_shown(reports, column).get("compile_seconds") for reports in rows.values()]
        for column in columns
    }
    if seconds := {column: found for column, found in seconds.items() if any(found)}:
        names = [_COMPILERS.get(column.title, column.title) for column in seconds]
        cells = [[_rounded(s) if s else "-" for s in found] for found in seconds.values()]
        rows_of_cells = zip(*cells, strict=True)
        yield f"Seconds to compile: {' / '.join(names)}", [" / ".join(r) for r in rows_of_cells]


def _failures(table: Table, rows: Results) -> Iterator[str]:
    """Yields a line for each error. One that several jobs share has a single line."""
    jobs: dict[tuple[str, str, str], list[str]] = {}
    for name, reports in rows.items():
        for contestant, found in reports.items():
            if "error" in found:
                key = _NAMES.get(contestant, contestant), found["absent"], found["error"][:200]
                jobs.setdefault(key, []).append(f'"{table.jobs[name].title}"')
    for (contestant, what, error), titles in jobs.items():
        where = "every job" if len(titles) == len(rows) > 1 else ", ".join(titles)
        yield f"- {contestant}, in {where}: {what} (`{error}`)\n"


def _section(table: Table, rows: Results) -> list[str]:
    columns = [*_OUR_COLUMNS, *table.rivals]
    cells = [
        (column.title, [_cell(_shown(r, column), table.shows_memory) for r in rows.values()])
        for column in columns
    ]
    titles = "Job", [table.jobs[name].title for name in rows]
    filled = [(title, column) for title, column in cells if set(column) != {"-"}]
    parts = [
        f"## {table.title}\n",
        f"Milliseconds{', and in brackets the peak MB' if table.shows_memory else ''}:\n",
        markdown([titles, *filled, *_compile_times(rows, columns)]),
        f"{table.note}\n" if table.note else "",
        "".join(_failures(table, rows)),
    ]
    return [part for part in parts if part]


def _by_table(results: Results) -> Iterator[tuple[Table, Results]]:
    for table in TABLES:
        if rows := {name: results[name] for name in table.jobs if name in results}:
            yield table, rows


def tables(setting: str, results: Results) -> str:
    sections = [part for table, rows in _by_table(results) for part in _section(table, rows)]
    return "\n".join([f"{setting}\n", *sections])


def plot(results: Results, file: Path) -> None:
    """Draws each job's speed-up over its fastest rival, as bars that start at a tie."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    colours = {_EAGER: "tab:orange", _COMPILED: "tab:blue"}
    groups = list(_by_table(results))
    heights = [len(rows) for _, rows in groups]
    figure = Figure(figsize=(10, 1.2 + 0.36 * (sum(heights) + len(groups))), layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    ratios = [1.0]
    for panel, (table, rows) in zip(panels, groups, strict=True):
        contestants = [c for column in table.rivals for c in column.contestants]
        rivals = [_fastest(reports, contestants) for reports in rows.values()]
        for row, (reports, rival) in enumerate(zip(rows.values(), rivals, strict=True)):
            for shift, (column, colour) in zip((-0.2, 0.2), colours.items(), strict=True):
                if rival and (ours := _shown(reports, column).get("ms")):
                    ratios.append(ratio := min(reports[rival]["ms"]) / min(ours))
                    bar = panel.barh(row + shift, ratio - 1, 0.4, left=1, color=colour)
                    panel.bar_label(bar, [_rounded(ratio)], padding=3, fontsize="small")
        panel.set_title(table.title, loc="left", fontweight="bold", fontsize="medium")
        panel.set_yticks(range(len(rows)), [table.jobs[n].title.replace("`", "") for n in rows])
        panel.set_ylim(len(rows) - 0.5, -0.5)
        names = [_NAMES.get(rival, rival) if rival else "" for rival in rivals]
        panel.secondary_yaxis("right").set_ticks(range(len(rows)), names, color="dimgray")
        panel.axvline(1, color="black", linewidth=0.8)
    panels[-1].set(xscale="log", xlim=(min(ratios) / 5, max(ratios) * 3))
    panels[-1].xaxis.set_major_formatter("{x:g}")
    panels[-1].xaxis.set_minor_formatter("")
    panels[-1].set_xlabel("Times as fast as the fastest rival, which is named on the right")
    legend = [Patch(color=colour, label=column.title) for column, colour in colours.items()]
    figure.legend(handles=legend, loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(file, dpi=100)
