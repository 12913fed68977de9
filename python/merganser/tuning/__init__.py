"""Measured choices in the place of the heuristics' own. See docs/tuning.md."""

from merganser.tuning._autotune import autotune
from merganser.tuning._table import Entry, Tuning

__all__ = ["Entry", "Tuning", "autotune"]
