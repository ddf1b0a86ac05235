"""Draws the tutorials' plots: runs the examples, and plots the variables that they leave.

    python docs/tutorials/draw_plots.py

It needs matplotlib and SciPy, and writes the PNG files beside itself.
"""

import runpy
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes

FOLDER = Path(__file__).resolve().parent
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"


def private_step(run: SimpleNamespace, left: Axes, right: Axes) -> None:
    bins = torch.logspace(-4, 2, 49)
    for norms, when, colour in (run.first_norms, "before", GREY), (run.last_norms, "after", BLUE):
        shown = norms.clamp(bins[0], bins[-1])
        left.hist(shown, bins, color=colour, alpha=0.7, label=f"{when} training")
    left.axvline(run.max_norm, color="black", linestyle="--", linewidth=1, label="the bound")
    left.set(title="Gradient norms of the public samples", xlabel="norm", ylabel="samples")
    left.set(xscale="log", yscale="log")
    left.legend()

    for curve, name, colour in (run.ordinary, "ordinary", GREY), (run.private, "private", BLUE):
        right.plot([*curve], [100 * a for a in curve.values()], color=colour, label=name)
    right.set(title="Accuracy on the public samples", xlabel="step", ylabel="percent")
    right.legend()


def attribution(run: SimpleNamespace, left: Axes, right: Axes) -> None:
    for axes in left, right:
        for label, (colour, marker) in enumerate([(BLUE, "o"), (ORANGE, "^")]):
            points = run.points[run.labels == label]
            axes.scatter(*points.T, s=12, color=colour, marker=marker, label=f"label {label}")
            if axes is left:
                # The suspects are drawn again on top, since their neighbours would hide them.
                points = run.points[run.suspects[run.labels[run.suspects] == label]]
                axes.scatter(*points.T, s=16, color=colour, marker=marker, zorder=2)
        axes.set(xlabel="first coordinate", ylabel="second coordinate")
    ring = {"s": 70, "facecolors": "none", "edgecolors": "black", "linewidths": 0.8}
    left.scatter(*run.points[run.suspects].T, **ring | {"facecolors": "white"}, label="suspect")
    left.set(title="The most self-influence")
    right.scatter(*run.points[run.supporters.flatten()].T, **ring, label="supporter")
    right.scatter(
        *run.queries.T, s=130, color="gold", edgecolors="black", marker="*", label="query"
    )
    right.set(title="The gradients most like a query's")
    for axes in left, right:
        axes.set(ylim=(-2.8, 3.6))
        axes.legend(loc="upper center", ncols=4, handletextpad=0.1, columnspacing=0.6)


def natural_gradient(run: SimpleNamespace, left: Axes, right: Axes) -> None:
    left.semilogy(run.adam_losses, color=GREY, label="Adam")
    left.semilogy(run.natural_losses, color=BLUE, label="natural gradient")
    left.set(title="Training loss", xlabel="step", ylabel="mean squared error")
    left.legend()

    natural = torch.vmap(run.predict, (None, 0))(run.weights, run.inputs)
    right.plot(run.inputs, run.targets, ".", color="black", markersize=4, label="targets")
    right.plot(run.inputs, run.model(run.inputs).detach(), color=GREY, label="Adam")
    right.plot(run.inputs, natural, color=BLUE, label="natural gradient")
    right.set(title=f"The fit after {run.STEPS} steps", xlabel="input", ylabel="output")
    right.set(ylim=(-1.3, 1.7))
    right.legend(loc="upper center", ncols=3, handlelength=1, columnspacing=1)


def filter_jacobians(run: SimpleNamespace, left: Axes, right: Axes) -> None:
    times = run.TIME_STEP * torch.arange(1, run.STEPS + 1)
    means, covariances = (part[0] for part in run.beliefs)
    left.plot(times, run.readings[0], ".", color=GREY, label="readings")
    right.plot(times, run.first_beliefs[0][0, :, 1], ":", color=ORANGE, label="before learning")
    for i, axes in enumerate([left, right]):
        mean, margin = means[:, i], 2 * covariances[:, i, i].sqrt()
        axes.plot(times, run.states[0, :, i], color="black", linewidth=1, label="truth")
        axes.plot(times, mean, color=BLUE, label="filter, ±2 std")
        axes.fill_between(times, mean - margin, mean + margin, color=BLUE, alpha=0.2, linewidth=0)
        axes.legend()
    left.set(title="The angle, which is read", xlabel="time (s)", ylabel="rad")
    right.set(title="The speed, which is hidden", xlabel="time (s)", ylabel="rad/s")


def wave_function(run: SimpleNamespace, left: Axes, right: Axes) -> None:
    energies = torch.stack(run.history)
    left.plot(energies.mean(1), color=BLUE, label="mean over the walkers")
    left.axhline(run.EXACT, color="black", linestyle="--", linewidth=1, label="exact")
    left.set(title="Energy", xlabel="step", ylabel="energy")
    left.legend()

    right.plot(energies.std(1), color=BLUE)
    right.set(title="Spread of the local energy", xlabel="step", ylabel="standard deviation")
    right.set(ylim=(0, None))


def newton_pde(run: SimpleNamespace, left: Axes, right: Axes) -> None:
    size = 3 * run.POINTS
    corner = run.to_scipy(run.matrix)[:size, :size].tocoo()
    left.plot(corner.col, corner.row, "s", color=BLUE, markersize=0.6)
    left.set(title="Entries in the Jacobian's corner", xlabel="column", ylabel="row")
    left.set(aspect="equal", xlim=(0, size), ylim=(size, 0))

    image = right.imshow(run.u, extent=(0, 1, 0, 1), origin="lower", cmap="inferno")
    right.set(title="The solution", xlabel="x", ylabel="y")
    plt.colorbar(image, label="temperature u")


PLOTS = private_step, attribution, natural_gradient, filter_jacobians, wave_function, newton_pde

if __name__ == "__main__":
    plt.rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    for draw in PLOTS:
        variables = runpy.run_path(str(FOLDER.parents[1] / f"examples/{draw.__name__}.py"))
        figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
        draw(SimpleNamespace(**variables), *panels)
        figure.savefig(FOLDER / f"{draw.__name__}.png", dpi=100)
