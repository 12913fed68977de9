"""The gate of a gated product, by itself."""

from typing import Annotated, Literal

from merganser.ops.activations import Activation, required_activation
from merganser.ops.spec import Array, Frontend, Gradient, Operator, PairIf
from merganser.ops.splits import by_rows

_ROWS = ("gate", "up", "out", "values", "scales")
_ALL = (*_ROWS, "grad_out", "grad_gate", "grad_up")

GATED_ACTIVATION_BACKWARD = Operator(
    "gated_activation_backward",
    dense_rows=("gate", "up", "grad_out"),
    rowwise=_ALL,
    splits=lambda call: [*by_rows(*_ROWS)(call), dict.fromkeys(_ROWS, -1)],
)
GATED_ACTIVATION = Operator(
    "gated_activation",
    gradient=Gradient.of(GATED_ACTIVATION_BACKWARD),
    dense_rows=("gate", "up"),
    rowwise=_ROWS,
    splits=GATED_ACTIVATION_BACKWARD.splits,
)
GATED_ACTIVATION_QUANTIZED = Operator(
    "gated_activation_quantized", dense_rows=("gate", "up"), rowwise=_ROWS, splits=by_rows(*_ROWS)
)


def refuse_scales(operator: str, power_of_two_scales: bool, static_scale: object) -> None:
    """For a call that does not quantise."""
    if power_of_two_scales or static_scale is not None:
        name = "power_of_two_scales" if power_of_two_scales else "static_scale"
        raise ValueError(f"[{operator}] {name}: expected it only to quantize")


def gated_activation(
    frontend: Frontend[Array],
    /,
    gate: Array,
    up: Array,
    *,
    activation: Activation | None = "silu",
    gate_limit: float | None = None,
    quantize: Literal["row", "group"] | None = None,
    power_of_two_scales: bool = False,
    static_scale: Array | None = None,
    implementation: str | None = None,
) -> Annotated[Array | tuple[Array, Array], PairIf("quantize")]:
    """activation(gate) * up, computed in float32, as a gated product's epilogue does.

    Args:
        gate, up: [..., N] in one of bfloat16, float16 and float32. They may be the two halves of
            one tensor's rows.
        activation, gate_limit: as in `gated_linear`.
        quantize: return the (values, scales) that `quantize_fp8` with this granularity would make
            of the result. There is then no gradient.
        power_of_two_scales: round each scale up to a power of two first.
        static_scale: one float32. With `quantize="row"` every row has this scale, and saturates.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> gate, up = torch.tensor([[2.0, -1.0, 448.0, 5.0]]).chunk(2, -1)
        >>> mg.gated_activation(gate, up, activation="relu")
        tensor([[896.,   0.]])
        >>> values, scales = mg.gated_activation(gate, up, activation="relu", quantize="row")
        >>> values.float(), scales
        (tensor([[448.,   0.]]), tensor([[2.]]))

    See docs/row-operators.md#gates.
    """
    call = {
        "gate": gate,
        "up": up,
        "activation": required_activation(activation),
        "gate_limit": gate_limit,
        "implementation": implementation,
    }
    if quantize is None:
        refuse_scales("gated_activation", power_of_two_scales, static_scale)
        return frontend.call(GATED_ACTIVATION, **call)[0]
    values, scales = frontend.call(
        GATED_ACTIVATION_QUANTIZED,
        **call,
        quantize=quantize,
        power_of_two_scales=power_of_two_scales,
        static_scale=static_scale,
    )
    return values, scales
