"""Merganser's operators for PyTorch."""

from merganser.ops import kda as _kda
from merganser.ops.spec import export
from merganser.torch._frontend import FRONTEND as _FRONTEND

__all__ = ["kda"]

kda = export(_FRONTEND, _kda.kda, _kda.KDA)
