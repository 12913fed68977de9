"""RMSNorm and LayerNorm."""

from typing import Annotated, Any, Literal

from merganser.ops.activations import GateActivation, norm_gate_activation
from merganser.ops.gate import refuse_scales
from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    PairIf,
    Split,
    gradients_from,
    shape_of,
)
from merganser.ops.splits import along, by_rows

_SHARED = (
    "weight",
    "bias",
    "gate",
    "eps",
    "weight_offset",
    "gate_activation",
    "implementation",
    "batch_invariant",
)
_ROWS = (
    *("x", "residual", "gate", "out", "residual_out"),
    *("mean", "inverse_deviation", "values", "scales"),
)


def _save(frontend: Frontend[Any], call: Arguments) -> dict[str, Any]:
    x, residual = call["x"], call["residual"]
    # x and the residual have the same gradient, so it is written twice only for two dtypes.
    apart = residual is not None and residual.dtype != x.dtype
    return {
        "x": call.get("residual_out", x),
        "x_dtype": frontend.dtype_name(x.dtype),
        "residual_dtype": frontend.dtype_name(residual.dtype) if apart else None,
        "inverse_deviation": None,
        **{name: call[name] for name in _SHARED},
    }


def _splits(call: Arguments) -> list[Split]:
    splits = by_rows(*_ROWS)(call)
    per_head = [name for name in ("weight", "bias") if len(shape_of(call[name])) == 2]
    return [*splits[:-1], *({**heads, **along(0, *per_head)} for heads in splits[-1:])]


def _define(name: str) -> Operator:
    rows = ("x", "gate", "grad_out", "grad_residual_out")
    backward_operator = Operator(
        f"{name}_backward",
        dtype_options=("x_dtype", "residual_dtype"),
        dense_rows=rows,
        invariant_rows=(*rows, "weight", "bias"),
        dense=("weight", "bias", "inverse_deviation"),
        rowwise=(*rows, "inverse_deviation", "grad_x", "grad_residual", "grad_gate"),
        splits=_splits,
    )

    def backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
        gradients = gradients_from(
            frontend,
            backward_operator,
            **saved,
            grad_out=upstream["out"],
            grad_residual_out=upstream.get("residual_out"),
        )
        return {"residual": gradients["x"], **gradients}

    return Operator(
        name,
        gradient=Gradient((backward_operator,), _save, backward),
        dtype_options=("out_dtype", "residual_dtype", "statistics_dtype"),
        dense_rows=("x", "residual", "gate"),
        invariant_rows=("x", "residual", "gate", "weight", "bias"),
        dense=("weight", "bias"),
        rowwise=_ROWS,
        splits=_splits,
    )


RMS_NORM = _define("rms_norm")
LAYER_NORM = _define("layer_norm")
RMS_NORM_QUANTIZED = Operator(
    "rms_norm_quantized",
    dtype_options=("residual_dtype",),
    dense_rows=("x", "residual", "gate"),
    aligned_rows=("x", "residual", "gate", "weight", "bias"),
    rowwise=_ROWS,
    splits=_splits,
)


def rms_norm(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Array | None = None,
    gate: Array | None = None,
    gate_activation: GateActivation = "silu",
    out_dtype: Any = None,
    residual_dtype: Any = None,
    quantize: Literal["row", "group"] | None = None,
    power_of_two_scales: bool = False,
    static_scale: Array | None = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> Annotated[
    Array | tuple[Array, Array] | tuple[Array, Array, Array], PairIf("residual", "quantize")
]:
    """RMSNorm over the last axis, computed in float32. With y = x + residual:

        out = (y * rsqrt(mean(y^2) + eps) * (weight + weight_offset) + bias) * activation(gate)

    Each tensor may be bfloat16, float16 or float32.

    Args:
        x, residual, gate: [..., N].
        weight, bias: [N], or [H, N] for an x of [..., H, N].
        out_dtype: that of x by default.
        residual_dtype: what y is rounded to before it is normalised; the residual's by default.
        quantize: in place of out, return the values and scales that `quantize_fp8` with this
            granularity would make of it. There is then no `out_dtype`, and no gradient.
        power_of_two_scales: round each scale up to a power of two first.
        static_scale: one float32. With `quantize="row"` every row has this scale, and saturates.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        batch_invariant: whether a row must give the same bits in any batch.

    Returns:
        out, or (out, y) if a residual is given. With `quantize`, (values, scales) or
        (values, scales, y).

    Example:
        >>> x = torch.tensor([[3.0, 4.0]])
        >>> mg.rms_norm(x)
        tensor([[0.8485, 1.1314]])
        >>> out, y = mg.rms_norm(x, residual=torch.tensor([[1.0, 0.0]]))
        >>> y
        tensor([[4., 4.]])

    See docs/row-operators.md#norms.
    """
    if residual is None and residual_dtype is not None:
        raise ValueError("[rms_norm] residual_dtype: expected none with no residual")
    call = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "eps": eps,
        "weight_offset": weight_offset,
        "residual": residual,
        "gate": gate,
        "gate_activation": norm_gate_activation(gate_activation),
        "residual_dtype": residual_dtype,
        "implementation": implementation,
        "batch_invariant": batch_invariant,
    }
    if quantize is not None:
        if out_dtype is not None:
            raise ValueError("[rms_norm] out_dtype: expected none beside quantize")
        values, scales, *y = frontend.call(
            RMS_NORM_QUANTIZED,
            **call,
            quantize=quantize,
            power_of_two_scales=power_of_two_scales,
            static_scale=static_scale,
        )
        return (values, scales, y[0]) if y else (values, scales)
    refuse_scales("rms_norm", power_of_two_scales, static_scale)
    results = frontend.call(RMS_NORM, **call, out_dtype=out_dtype, statistics_dtype=None)
    return results[0] if residual is None else (results[0], results[1])


def layer_norm(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Array | None = None,
    gate: Array | None = None,
    gate_activation: GateActivation = "silu",
    out_dtype: Any = None,
    residual_dtype: Any = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> Annotated[Array | tuple[Array, Array], PairIf("residual")]:
    """LayerNorm over the last axis: `rms_norm`, with each row's mean subtracted first.

    Example:
        >>> mg.layer_norm(torch.tensor([[1.0, 2.0, 6.0]]))
        tensor([[-0.9258, -0.4629,  1.3887]])

    See docs/row-operators.md#norms.
    """
    if residual is None and residual_dtype is not None:
        raise ValueError("[layer_norm] residual_dtype: expected none with no residual")
    results = frontend.call(
        LAYER_NORM,
        x=x,
        weight=weight,
        bias=bias,
        eps=eps,
        weight_offset=weight_offset,
        residual=residual,
        gate=gate,
        gate_activation=norm_gate_activation(gate_activation),
        out_dtype=out_dtype,
        residual_dtype=residual_dtype,
        statistics_dtype=None,
        implementation=implementation,
        batch_invariant=batch_invariant,
    )
    return results[0] if residual is None else (results[0], results[1])
