"""The names of activations. A function goes by the same names in every operator that has it.

The public functions give an operator the name that the library knows. Any other passes through
unchanged, for the library to refuse with a list of the functions that the operator has.
"""

from typing import Literal

Identity = Literal["identity", "none"]
Silu = Literal["silu", "swish"]

ConvActivation = Identity | Silu
GateActivation = Silu | Literal["sigmoid"]
PlainActivation = (
    Identity
    | GateActivation
    | Literal["relu", "relu_sq", "gelu", "gelu_tanh", "quick_gelu", "tanh"]
)
Activation = PlainActivation | Literal["swiglu_oai", "situ"]

_SYNONYMS = {"none": "identity", "swish": "silu"}


def optional_activation(name: str | None) -> str | None:
    """For a product that may go without one."""
    return _SYNONYMS.get(name, name) if isinstance(name, str) else name


def required_activation(name: str | None) -> str | None:
    """For a product that always has one."""
    return "identity" if name is None else optional_activation(name)


def conv_activation(name: str | None) -> str | None:
    """The convolution knows both names of SiLU, and the identity only as no activation."""
    return None if optional_activation(name) == "identity" else name


def norm_gate_activation(name: str | None) -> str | None:
    """A norm's gate has no identity, so None is refused as its other names are."""
    return "silu" if name == "swish" else "none" if name is None else name
