"""Merganser's operators for PyTorch."""

from merganser.ops import convolution as _convolution
from merganser.ops import cross_entropy as _loss
from merganser.ops import kda as _kda
from merganser.ops import norm as _norm
from merganser.ops import softmax as _softmax
from merganser.ops.spec import export
from merganser.torch._frontend import FRONTEND as _FRONTEND

__all__ = [
    "causal_conv1d",
    "causal_conv1d_decode",
    "cross_entropy",
    "gated_delta_rule",
    "kda",
    "layer_norm",
    "rms_norm",
    "softmax",
]

causal_conv1d = export(_FRONTEND, _convolution.causal_conv1d, _convolution.CAUSAL_CONV1D)
causal_conv1d_decode = export(
    _FRONTEND, _convolution.causal_conv1d_decode, _convolution.CAUSAL_CONV1D_DECODE
)
cross_entropy = export(
    _FRONTEND, _loss.cross_entropy, _loss.CROSS_ENTROPY, _loss.CROSS_ENTROPY_IN_PLACE
)
gated_delta_rule = export(_FRONTEND, _kda.gated_delta_rule, _kda.GATED_DELTA_RULE)
kda = export(_FRONTEND, _kda.kda, _kda.KDA)
layer_norm = export(_FRONTEND, _norm.layer_norm, _norm.LAYER_NORM)
rms_norm = export(_FRONTEND, _norm.rms_norm, _norm.RMS_NORM)
softmax = export(_FRONTEND, _softmax.softmax, _softmax.SOFTMAX)
