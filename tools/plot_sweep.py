"""Draws the row operators' sweep of row lengths from validation/."""

import matplotlib.pyplot as plt

from families import ROOT
from figures import CARD, card_record


def main() -> None:
    sweep = card_record()["families"]["rowwise"]["sweep"]
    # Text stays text, and the same record gives the same file.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "merganser", "font.size": 9})
    figure, grid = plt.subplots(3, 3, figsize=(10, 7), sharex=True, sharey=True, layout="tight")
    for axes, (name, shares) in zip(grid.flat, sweep.items(), strict=True):
        for label, parity in (("multiple of 8", 0), ("odd", 1)):
            points = {int(n): 100 * share for n, share in shares.items() if int(n) % 2 == parity}
            axes.plot(list(points), list(points.values()), ".-", label=label)
        axes.set(title=name, ylim=(0, 105))
        axes.set_xscale("log", base=2)
        axes.grid(alpha=0.3)
    grid[0, 0].legend(title="Row length", loc="lower left")
    figure.suptitle(f"Row operators in bfloat16 on an {CARD}")
    figure.supxlabel("Elements in a row")
    figure.supylabel("Floor / time (%)")
    figure.savefig(ROOT / "docs" / "row-sweep.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
