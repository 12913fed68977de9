"""The delta-rule operators of the `fla-core` package, on any device that Merganser runs on."""

from merganser.compat.fla import ops
from merganser.compat.fla._backend import register_backend

__all__ = ["ops", "register_backend"]

__version__ = "0.6.2"
"""The release whose interface this is. Transformers reads it."""
