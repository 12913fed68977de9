"""The delta-rule operators of the `fla-core` package, on any device that Merganser runs on."""

from merganser.compat.fla import ops

__all__ = ["ops"]
