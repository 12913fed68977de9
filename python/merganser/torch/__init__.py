"""Merganser's operators for PyTorch."""

from merganser.torch._frontend import TorchFrontend
from merganser.ops import kda as _kda
from merganser.ops.spec import export

__all__ = ["kda"]

_FRONTEND = TorchFrontend()

kda = export(_FRONTEND, _kda.kda, _kda.KDA)
