"""Charts as SVG data URIs. Each is as wide as a phone, so that the page can stack or tile them."""

import base64
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, VERMILION, GREEN, PURPLE, ORANGE = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"
INK, GREY, RULE = "#1d2733", "#5b6775", "#dfe4ea"
WIDTH = 3.6
BINS = 48
LINE_LETTERS = 38
# A score that spans this many times its least size is drawn on a logarithmic axis.
LOG_SPAN = 300
# How far an axis reaches past the known scores, in their own spans. A far set would squash them.
REACH = 2
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pvit",
    "text.parse_math": False,
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans"],
    "text.color": INK,
    "axes.labelcolor": GREY,
    "axes.edgecolor": RULE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 5),
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


class Stroke(NamedTuple):
    """How a series is drawn. Colour is never the only difference between two."""

    colour: str
    dashes: tuple[float, ...] = ()
    dots: bool = False


STROKES = [Stroke(BLUE), Stroke(VERMILION, (4, 2)), Stroke(GREEN, (1, 1.5))]
STROKES += [Stroke(PURPLE, (5, 1.5, 1, 1.5)), Stroke(ORANGE, (8, 2))]


class Estimate(NamedTuple):
    name: str
    value: float
    low: float
    high: float
    colour: str


def _chart[**P](draw: Callable[P, Axes]) -> Callable[P, str]:
    """Draw in our style, whatever the user's matplotlibrc says, and with no date in the file."""

    @wraps(draw)
    def uri(*arguments: P.args, **options: P.kwargs) -> str:
        file = io.StringIO()
        with matplotlib.style.context(["default", STYLE]):
            figure = draw(*arguments, **options).figure
            figure.canvas.print_figure(file, format="svg", metadata={"Date": None, "Creator": None})
        svg = file.getvalue().replace("'DejaVu Sans'", "system-ui")
        return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()

    return uri


def _axes(height: float, label: str, left: float = 0.16) -> Axes:
    """Margins are fixed, in inches: a layout engine would draw each chart twice."""
    below, above, right = 0.44, 0.08, 0.16
    total = below + height + above
    box = (left / WIDTH, below / total, (WIDTH - left - right) / WIDTH, height / total)
    axes = Figure(figsize=(WIDTH, total)).add_axes(box)
    axes.set_xlabel(label)
    axes.locator_params(nbins=5)
    return axes


def _rows(names: Sequence[str], notes: Sequence[str], height: float, label: str) -> Axes:
    """Row n spans y from −n − 1 to −n, and has its name and a note along its top."""
    axes = _axes(height * len(names), label)
    axes.set(yticks=[], ylim=(-len(names), 0))
    axes.spines["left"].set_visible(False)
    along: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "top"}
    for number, (name, note) in enumerate(zip(names, notes, strict=True)):
        room = LINE_LETTERS - len(note)
        shown = name if len(name) <= room else f"{name[: room // 2 - 1]}…{name[-(room // 2) :]}"
        axes.text(0, -number - 0.1, shown, **along)
        axes.text(1, -number - 0.1, note, ha="right", color=GREY, **along)
    return axes


@_chart
def intervals(estimates: Sequence[Estimate], label: str) -> Axes:
    """One row for each estimate: a dot on its interval."""
    notes = [f"{each.value:.2f}" for each in estimates]
    axes = _rows([each.name for each in estimates], notes, 0.42, label)
    for number, (_, value, low, high, colour) in enumerate(estimates):
        level = -number - 0.58
        axes.axhline(level, color=RULE, linewidth=0.6)
        axes.plot([low, high], [level] * 2, color=colour, alpha=0.4, lw=4, solid_capstyle="butt")
        axes.plot(value, level, "o", color=colour, markersize=5.5, clip_on=False)
    start, stop = axes.get_xlim()
    axes.set_xlim(max(0, start), min(100, stop))
    return axes


@_chart
def distributions(
    known: np.ndarray, unknown: Mapping[str, np.ndarray], notes: Sequence[str]
) -> Axes:
    """A histogram of the known images, and beneath it one for each OOD set, with its note."""
    sets, label = _spread([each.astype(np.float64) for each in (known, *unknown.values())])
    low, high = min(each.min() for each in sets), max(each.max() for each in sets)
    margin = max(0.01 * (high - low), 1e-6 * abs(high)) or 1.0
    edges = np.linspace(low - margin, high + margin, BINS + 1)
    threshold = np.sort(sets[0])[len(known) // 20]
    axes = _rows(["known", *unknown], ["", *notes], 0.7, label)
    for number, values in enumerate(sets):
        counts, floor = np.histogram(values, edges)[0], -number - 1
        tops, colour = floor + 0.64 * counts / counts.max(), VERMILION if number else BLUE
        axes.axhline(floor, color=RULE, linewidth=0.6)
        axes.stairs(tops, edges, baseline=floor, fill=True, color=colour, alpha=0.75, linewidth=0)
        axes.plot([threshold] * 2, [floor, floor + 0.66], color=INK, linewidth=1, dashes=(3, 2))
    axes.set_xlim(edges[0], edges[-1])
    return axes


def _spread(sets: Sequence[np.ndarray]) -> tuple[list[np.ndarray], str]:
    """The scores as they are drawn, and the axis's label. Outliers join the outermost bars."""
    tails = np.array([np.percentile(each, [1, 99]) for each in sets])
    low, high = tails.min(), tails.max()
    if high < 0 and low / high > LOG_SPAN:
        return [-np.log10(-each.clip(low, high)) for each in sets], "−log₁₀(−score)"
    if reach := REACH * np.ptp(tails[0]):
        low, high = max(low, tails[0, 0] - reach), min(high, tails[0, 1] + reach)
    return [each.clip(low, high) for each in sets], "score"


@_chart
def lines(
    series: Iterable[tuple[ArrayLike, ArrayLike, Stroke]], across: str, up: str, roc: bool = False
) -> Axes:
    """Curves on shared axes, the first on top. `roc` adds the diagonal of chance."""
    axes = _axes(2.5 if roc else 1.9, across, left=0.68)
    axes.set_ylabel(up)
    axes.grid()
    if roc:
        axes.plot([0, 100], [0, 100], color=RULE, linewidth=1)
        axes.set(xlim=(-2, 102), ylim=(-2, 102), xticks=range(0, 101, 25), yticks=range(0, 101, 25))
    for x, y, stroke in reversed(list(series)):
        if stroke.dots:
            axes.plot(x, y, "o", color=stroke.colour, markersize=6, mec="white", zorder=3)
        else:
            axes.plot(x, y, color=stroke.colour, linewidth=1.6, dashes=stroke.dashes)
    return axes
