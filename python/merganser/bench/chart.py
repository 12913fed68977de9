"""Draws a run: for each case ours and the peers, against the floor."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from merganser._console import printable
from merganser.bench.results import OURS, Run

_OUR_COLOUR = "#0b6e4f"
_PEER_COLOURS = ("#a7b1bd", "#e0a458", "#7fa6d6", "#c88ea7", "#b5c689")
_INCHES_PER_BAR = 0.17
_GAP = 0.7  # between cases, in bars
# Text stays text, and the same run gives the same file.
STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "merganser", "font.size": 9}
_NO_FORMULAS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
}


def save(figure: Figure, path: Path) -> None:
    undated = {"Date": None, "Creator": None} if path.suffix.lower() == ".svg" else None
    figure.savefig(path, metadata=undated, dpi=150)


def _add_bars(axes: Axes, run: Run) -> float:
    """Returns their height, in bars. Times differ a thousandfold, so a bar shows a speed."""
    peers = sorted({name for result in run.cases.values() for name in result.contenders} - {OURS})
    colours = {OURS: _OUR_COLOUR}
    colours |= {name: _PEER_COLOURS[i % len(_PEER_COLOURS)] for i, name in enumerate(peers)}
    position, centres = 0.0, []
    in_legend: dict[str, Any] = {}
    for result in run.cases.values():
        names = [name for name in colours if name in result.contenders]
        centres.append(position + (len(names) - 1) / 2)
        for name in names:
            time, right = result.contenders[name].microseconds, result.contenders[name].right
            speed = 100 * result.floor_microseconds / time
            bar = axes.barh(position, speed, 0.9, color=colours[name], hatch="" if right else "//")
            label = f"{time:,.{int(time < 100)}f} µs{'' if right else ', wrong'}"
            behind = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
            axes.bar_label(bar, [label], padding=3, fontsize=8, bbox=behind)
            in_legend.setdefault(name, bar)
            position += 1
        position += _GAP
    floor = axes.axvline(100, color="black", linestyle="--", linewidth=0.8, zorder=0)
    axes.set_yticks(centres, [printable(name) for name in run.cases])
    axes.set_ylim(position - _GAP, -1)
    handles = [*in_legend.values(), floor]
    legend = axes.figure.legend(
        handles, ["floor"] * len(handles), loc="outside lower center", ncols=6, frameon=False
    )
    # Given as a label, a name that starts with an underscore would be left out.
    for text, name in zip(legend.get_texts(), in_legend, strict=False):
        text.set_text(printable(name))
    return position


def draw(run: Run, path: Path) -> None:
    with rc_context(STYLE | _NO_FORMULAS):
        figure = Figure(layout="constrained")
        axes = figure.subplots()
        figure.set_size_inches(8, 1.3 + _INCHES_PER_BAR * _add_bars(axes, run))
        axes.set_xlim(0, axes.get_xlim()[1] + 12)
        axes.set_xlabel("Speed, in percent of the floor's (longer is faster)")
        axes.set_title(printable(run.device))
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right"]].set_visible(False)
        save(figure, path)
