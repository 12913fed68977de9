"""Merganser's operators for JAX."""

from merganser.jax._frontend import FRONTEND as _FRONTEND
from merganser.ops import kda as _kda
from merganser.ops.spec import export

__all__ = ["kda"]

kda = export(_FRONTEND, _kda.kda, _kda.KDA)
