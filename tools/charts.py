"""Draws the charts in docs/charts from validation/. It needs Matplotlib, and no built library."""

import fnmatch
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from families import ROOT
from figures import CARD, card_record

sys.path.insert(0, str(ROOT / "python"))
from merganser.bench import chart, results

FOLDER = ROOT / "docs" / "charts"
# The cases of each chart. One that the record lacks is left out.
CHARTS = {
    "headline": (
        "kda_fwd/T8192_H96",
        "rms_norm_fwd/32768x7168",
        "cross_entropy_fwd/8192x128256",
        "gemm/8192x8192x8192",
        "gemm_swiglu/*",
        "gemm_fp8/*",
        "linear_cross_entropy/*",
        "top_k/64x151936_k50",
        "moe_combine/8192x8x7168",
        "grouped_gemm/*_uniform",
        "attention_fwd/causal_D128",
        "paged_decode/B64_ctx4096",
        "mla_decode/B128_ctx4096_H128",
    ),
    "delta": ("kda_fwd/*", "gdn_fwd/*", "kda_train/*", "gdn_train/*"),
    "gemm": ("gemm*", "linear*"),
    "routing": ("top_k*", "route*", "moe_sort/*", "moe_gather/*", "moe_scatter/*", "moe_combine*"),
    "experts": ("grouped*", "moe/*", "moe_fp8/*", "moe_train/*"),
    "attention": ("attention_fwd/*", "attention_train/*"),
    "paged": ("paged_decode/*", "paged_prefill/*", "mla_decode/*"),
}


def draw_sweep(sweep: dict[str, dict[str, float]], path: Path) -> None:
    with rc_context(chart.STYLE):
        figure = Figure(figsize=(10, 7), layout="tight")
        grid = figure.subplots(3, 3, sharex=True, sharey=True, squeeze=False)
        for axes, (name, shares) in zip(grid.flat, sweep.items(), strict=True):
            for label, parity in (("multiple of 8", 0), ("odd", 1)):
                points = {int(n): 100 * x for n, x in shares.items() if int(n) % 2 == parity}
                axes.plot(list(points), list(points.values()), ".-", label=label)
            axes.set(title=name, ylim=(0, 105))
            axes.set_xscale("log", base=2)
            axes.grid(alpha=0.3)
        grid[0, 0].legend(title="Row length", loc="lower left")
        figure.suptitle(f"Row operators in bfloat16 on an {CARD}")
        figure.supxlabel("Elements in a row")
        figure.supylabel("Floor / time (%)")
        chart.save(figure, path)


def drawings() -> dict[str, tuple[Callable[[Any, Path], None], Any]]:
    """For each chart, what draws it and its data."""
    record = card_record()
    run = results.parse(record)
    found: dict[str, tuple[Callable[[Any, Path], None], Any]] = {}
    for name, patterns in CHARTS.items():
        if names := [case for pattern in patterns for case in fnmatch.filter(run.cases, pattern)]:
            found[name] = chart.draw, results.Run(run.device, {n: run.cases[n] for n in names})
    if sweep := record["families"]["rowwise"].get("sweep"):
        found["row-sweep"] = draw_sweep, sweep
    return found


def main() -> int:
    stale = False
    for name, (draw, data) in drawings().items():
        path = FOLDER / f"{name}.svg"
        # Matplotlib's output changes between releases, so a check compares only the data.
        stamp = f"<!-- data: {hashlib.sha256(repr(data).encode()).hexdigest()} -->\n"
        if "--check" not in sys.argv:
            draw(data, path)
            path.write_text(path.read_text(encoding="utf-8") + stamp, encoding="utf-8")
        elif not (path.exists() and path.read_text(encoding="utf-8").endswith(stamp)):
            stale = True
            print(f"{path.relative_to(ROOT)} differs from validation/: run `make figures`")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
