"""Measures this card's entries of the table that the library holds (`make shipped-tuning`)."""

import sys
from pathlib import Path

from merganser import cli
from validate import LAYERS

TABLE = Path(__file__).parents[1] / "src" / "core" / "shipped_tuning.json"
# With fewer tokens a product waits for its weight, and with more it fills the card, whatever its
# tiles.
TOKENS = (256, 128, 512)
CASES = [
    f"gemm/{tokens}x{weight}"
    for tokens in TOKENS
    for weights in LAYERS.values()
    for weight in weights
]

if __name__ == "__main__":
    # Cards of one model differ a little, so a smaller gain might not hold on another.
    sys.exit(cli.main(["tune", *CASES, "--device=cuda", "--least-gain=4", f"--output={TABLE}"]))
