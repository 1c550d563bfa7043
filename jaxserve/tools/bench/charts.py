"""Draws the report's charts."""

import io
import math
from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from jaxserve.core.step_stats import DECODE, IDLE, PADDING, PREEMPTED, PROMPT
from jaxserve.tools.bench.run import STALL, Run
from jaxserve.tools.bench.settings import LATENCIES, OF_A_REQUEST

STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "text.parse_math": False,  # a label is a user's text
}
WIDTH = 10.5  # inches
POINTS = 1200  # across a chart, however long the run
DASHES = "-", "--", "-.", ":"  # so that a line shows through an equal one
RED = "#d1342f"
ACTIVITIES = {
    PROMPT: ("prompt", "#e69f00"),
    DECODE: ("decode", "#2a74b5"),
    PADDING: ("padding or held", "#b3b3b3"),
    PREEMPTED: ("preempted, catching up", RED),
    IDLE: ("idle", "#f5f5f5"),
}


def png(figure: Figure) -> bytes:
    with rc_context(STYLE), io.BytesIO() as stream:
        figure.savefig(stream, format="png", dpi=150, metadata={"Software": None})
        return stream.getvalue()


def _panels(rows: int, columns: int, height: float, **sharing: bool) -> tuple[Figure, list[Axes]]:
    figure = Figure((WIDTH, height))
    return figure, list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)  # type: ignore[call-overload]


def _legend(figure: Figure, axes: Axes) -> None:
    lines = axes.get_lines()
    figure.legend(lines, [str(line.get_label()) for line in lines], loc="outside upper left", ncols=5)


def _logarithmic_if_wide(axis: Axis, set_scale: Callable[[str], None]) -> bool:
    low, high = axis.get_data_interval()
    if wide := high > 20 * low > 0:
        set_scale("log")
        axis.set(major_locator=LogLocator(numticks=5), minor_formatter=NullFormatter())
    else:
        axis.set_major_locator(MaxNLocator(4))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
    return bool(wide)


@rc_context(STYLE)
def trade_off(subjects: Sequence[Sequence[Run]]) -> Figure:
    """Draws a line for each policy, through its runs in order of rate."""
    figure, panels = _panels(1, 3, 3.3)
    for axes, name in zip(panels, OF_A_REQUEST, strict=True):
        for runs, marker in zip(subjects, cycle("os^Dv<>")):  # hollow and unlike, so that equal points all show
            ordered = [run for run in sorted(runs, key=lambda run: run.rate) if len(run.latencies[name])]
            throughput = [sum(one.output_tokens for one in run.completed) / run.duration for run in ordered]
            latency = [np.percentile(run.latencies[name], 99) for run in ordered]
            axes.plot(throughput, latency, marker=marker, markerfacecolor="none", markersize=7, label=runs[0].label)
        axes.set(title=f"{LATENCIES[name]}, p99 ms", xlabel="output tokens a second")
        if not _logarithmic_if_wide(axes.yaxis, axes.set_yscale):
            axes.set_ylim(0, max(1.1 * axes.dataLim.y1, 1e-3))
        axes.set_xlim(0, max(1.1 * axes.dataLim.x1, 1e-3))
        axes.grid(alpha=0.3)
    _legend(figure, panels[0])
    return figure


@rc_context(STYLE)
def distributions(runs: Sequence[Run]) -> Figure:
    figure, panels = _panels(1, 4, 3, sharey=True)
    shares = np.concatenate([np.linspace(0, 99, 200), np.linspace(99, 100, 21)])
    for axes, (name, title) in zip(panels, LATENCIES.items(), strict=True):
        for run, dashes in zip(runs, cycle(DASHES)):
            values = np.maximum(run.latencies[name], 0.01)
            points = np.percentile(values, shares) if len(values) else shares * np.nan
            axes.plot(points, shares, linestyle=dashes, label=run.label)
        axes.set(title=title, xlabel="ms")
        axes.grid(alpha=0.3)
        _logarithmic_if_wide(axes.xaxis, axes.set_xscale)
    panels[0].set_ylabel("% at or below")
    _legend(figure, panels[0])
    return figure


@rc_context(STYLE)
def pressure(runs: Sequence[Run]) -> Figure:
    figure, (pool, queue) = _panels(2, 1, 4, sharex=True)
    for run, dashes in zip(runs, cycle(DASHES)):
        ends = np.array([step.end for step in run.steps])
        used = [100 * step.pages_used / int(run.options["num_pages"]) for step in run.steps]
        for axes, values in (pool, used), (queue, [step.waiting for step in run.steps]):
            axes.plot(*_peaks(ends, np.array(values)), label=run.label, linewidth=1.2, linestyle=dashes)
    pool.set(title="KV pool in use, %", ylim=(0, None))
    queue.set(title="Requests waiting", xlabel="seconds", xlim=(0, None), ylim=(0, max(queue.get_ylim()[1], 1)))
    queue.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(figure, pool)
    return figure


@rc_context(STYLE)
def step_times(runs: Sequence[Run]) -> Figure:
    figure, panels = _panels(len(runs), 1, 0.8 + 1.4 * len(runs), sharex=True, sharey=True)
    for axes, run in zip(panels, runs, strict=True):
        for steps, style in (run.steps, {"markersize": 2}), (run.stalls, {"marker": "x", "color": RED}):
            ends, seconds = np.reshape([(step.end, step.seconds) for step in steps], (-1, 2)).T
            axes.plot(ends, 1000 * seconds, **{"marker": ".", "linestyle": "", "color": "#2a74b5"} | style)
        axes.set(title=f"{run.label}: {len(run.stalls):,} stalls in {len(run.steps):,} steps", ylabel="ms")
    panels[-1].set(xlabel="seconds", xlim=(0, None), ylim=(0, 1.05 * max(panels[-1].get_ylim()[1], 1e-3)))
    stall = f"stall: streams waited on prompts for over {STALL} times a median decode step"
    figure.legend(panels[0].get_lines(), ["step", stall], loc="outside upper left", ncols=2)
    return figure


@rc_context(STYLE)
def timelines(runs: Sequence[Run]) -> Figure:
    figure, panels = _panels(len(runs), 1, 0.8 + 1.7 * len(runs), sharex=True)
    span = max(run.duration for run in runs)
    slots = max((len(step.slots) for run in runs for step in run.steps), default=1)
    colours = ListedColormap([colour for _, colour in ACTIVITIES.values()])
    for axes, run in zip(panels, runs, strict=True):
        picture = {"extent": (0, span, slots - 0.5, -0.5), "vmin": -0.5, "vmax": len(ACTIVITIES) - 0.5}
        axes.imshow(_slot_grid(run, span, slots), colours, aspect="auto", interpolation="nearest", **picture)  # type: ignore[arg-type]
        if slots <= 32:
            axes.hlines(np.arange(0.5, slots - 1), 0, span, color="white", linewidth=24 / max(slots, 12))
        victims = [(step.end - step.seconds, slot) for step in run.steps for slot in step.victims if slot < slots]
        axes.plot(*np.reshape(victims, (-1, 2)).T, "x", color=RED, markersize=4)
        axes.set(title=f"{run.label}: {run.duration:.3g} s", ylabel="slot")
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    panels[-1].set(xlabel="seconds", xlim=(0, span))
    handles = [Patch(facecolor=colour, edgecolor="#ccc", label=name) for name, colour in ACTIVITIES.values()]
    evicted = Line2D([], [], marker="x", linestyle="", color=RED, label="preempted")
    figure.legend(handles=[*handles, evicted], loc="outside upper left", ncols=6)
    return figure


def _slot_grid(run: Run, span: float, slots: int) -> np.ndarray:
    """Returns `[slots, POINTS]`: what each slot was doing at each instant, as an index into `ACTIVITIES`."""
    codes = {letter: code for code, letter in enumerate(ACTIVITIES)}
    grid = np.full((slots, POINTS), codes[IDLE])
    instants = (np.arange(POINTS) + 0.5) * span / POINTS
    for column, index in enumerate(np.searchsorted([step.end for step in run.steps], instants)):
        if index < len(run.steps) and (step := run.steps[index]).end - step.seconds <= instants[column]:
            grid[: len(step.slots), column] = [codes[letter] for letter in step.slots]
    return grid


def _peaks(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns at most `POINTS` points, each the highest of its stretch."""
    starts = np.arange(0, len(times), max(math.ceil(len(times) / POINTS), 1))
    return times[starts], np.maximum.reduceat(values, starts) if len(times) else values
