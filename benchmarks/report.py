"""The measurements as Markdown tables, and as a plot."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .cases import SWEEPS
from .measure import Reports

#: By number of threads and by case.
Results = dict[int, dict[str, Reports]]


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2f}"


def _time(report: dict[str, Any]) -> str:
    if "ms" not in report:
        return str(report.get("absent", "-"))
    best, median = min(report["ms"]), statistics.median(report["ms"])
    return _number(best) + (f" +{median / best - 1:.0%}" if len(report["ms"]) > 2 else "")


def _memory(report: dict[str, Any]) -> str:
    return "-" if report.get("peak_bytes") is None else f"{report['peak_bytes'] / 1e6:.0f}"


def speedup(reports: Reports, peer: str, ours: str = "overlay") -> float | None:
    theirs, mine = (reports.get(name, {}).get("ms") for name in (peer, ours))
    return min(theirs) / min(mine) if theirs and mine else None


def markdown(columns: Sequence[tuple[str, Sequence[str]]]) -> str:
    """Returns a table, from the title and the cells of each column."""
    titles, cells = zip(*columns, strict=True)
    rows = [titles, ["---"] * len(titles), *zip(*cells, strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _table(cases: dict[str, Reports], columns: dict[str, Callable[[Reports], str]]) -> str:
    cells = {
        title: [cell(reports) for reports in cases.values()] for title, cell in columns.items()
    }
    filled = [(title, column) for title, column in cells.items() if set(column) != {"-"}]
    return markdown([("case", list(cases)), *filled])


def tables(results: Results) -> str:
    def of(name: str, show: Callable[[dict[str, Any]], str]) -> Callable[[Reports], str]:
        return lambda reports: show(reports.get(name, {}))

    def ratio(peer: str, ours: str = "overlay") -> Callable[[Reports], str]:
        return lambda reports: f"{x:.2f}x" if (x := speedup(reports, peer, ours)) else "-"

    def compile_time(report: dict[str, Any]) -> str:
        return f"{report['compile_seconds']:.1f}" if "compile_seconds" in report else "-"

    parts = []
    for threads, cases in results.items():
        names = list(dict.fromkeys(name for reports in cases.values() for name in reports))
        times = {name: of(name, _time) for name in names}
        times |= {
            "vs stock": ratio("stock"),
            "vs JAX": ratio("jax"),
            "compiled vs JAX": ratio("jax", "compiled"),
            "vs batched": ratio("batched"),
        }
        costs = {name: of(name, _memory) for name in names}
        costs["JAX's compile time (s)"] = of("jax", compile_time)
        costs["our compile time (s)"] = of("compiled", compile_time)
        parts += [
            f"Best time in ms on {threads} thread(s), and the median's excess over it:\n",
            _table(cases, times),
            "Peak memory of one call, in MB:\n",
            _table(cases, costs),
        ]
    return "\n".join(parts)


def plot(results: Results, file: Path) -> None:
    """How many times faster than stock and JAX: the workloads as bars, and each sweep as lines."""
    from matplotlib.figure import Figure

    most = max(results)
    workloads = {n: r for n, r in results[most].items() if not n.startswith(("sweep", "scale"))}
    sweeps = [axis for axis in SWEEPS if any(f"sweep-{axis}" in name for name in results[most])]
    layout = [["bars"] * max(len(sweeps), 1)] * bool(workloads) + [sweeps] * bool(sweeps)
    figure = Figure(figsize=(12, 3.8 * len(layout)), layout="constrained")
    panels: dict[str, Any] = figure.subplot_mosaic(layout)
    for shift, (peer, colour) in enumerate({"stock": "tab:orange", "jax": "tab:blue"}.items()):
        if workloads:
            ratios = [speedup(reports, peer) for reports in workloads.values()]
            places = [i + 0.4 * shift - 0.2 for i, x in enumerate(ratios) if x]
            heights = [x - 1 for x in ratios if x]
            panels["bars"].bar(places, heights, 0.4, bottom=1, color=colour, label=peer)
            panels["bars"].set_xticks(range(len(workloads)), workloads, rotation=40, ha="right")
        for axis in sweeps:
            for threads, cases in results.items():
                sizes = [n for n in SWEEPS[axis] if f"sweep-{axis}-{n}" in cases]
                ratios = [speedup(cases[f"sweep-{axis}-{n}"], peer) for n in sizes]
                style = "o-" if threads == most else "o:"
                label = f"{peer}, {threads} thread(s)"
                panels[axis].plot(sizes, ratios, style, color=colour, label=label)
            panels[axis].set(xscale="log", xlabel=axis)
            panels[axis].set_xticks(list(SWEEPS[axis]), map(str, SWEEPS[axis]))
    for panel in panels.values():
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.minorticks_off()
        panel.axhline(1, color="black", linewidth=0.8)
    for row in layout:
        panels[row[0]].set_ylabel("times faster than")
        panels[row[0]].legend(fontsize="small")
    figure.savefig(file, dpi=90)
