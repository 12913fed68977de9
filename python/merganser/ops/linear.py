"""Layers whose weights are [N, K]: linear, gated linear, and two of them as an MLP."""

from typing import Any

from merganser._quantized_weight import QuantizedWeight
from merganser.ops import gemm, quantized
from merganser.ops.activations import (
    Activation,
    PlainActivation,
    optional_activation,
    required_activation,
)
from merganser.ops.gemm import GateLayout
from merganser.ops.quantized import Precision
from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, Split, wants
from merganser.ops.splits import along, by_rows

_AS_GEMM = {"x": "a", "weight": "b", "bias": "bias"}
_MLP_INPUTS = ("x", "up", "down", "up_bias", "down_bias")
_ROWS = ("x", "out", "pre_activation")


def _save(frontend: Frontend[Any], call: Arguments) -> dict[str, Any]:
    as_gemm = {theirs: call[ours] for ours, theirs in _AS_GEMM.items()} | {
        "wanted": ",".join(theirs for ours, theirs in _AS_GEMM.items() if wants(call, ours)),
        "gate_layout": call.get("layout"),
        "gate_limit": call.get("gate_limit"),
        "transpose_a": False,
        "transpose_b": True,
        "alpha": 1.0,
        "beta": 1.0,
        "return_pre_activation": False,
        **dict.fromkeys(("c", "row_scale", "column_scale")),
    }
    return gemm.save(frontend, {**call, **as_gemm})


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    gradients = gemm.backward(frontend, saved, upstream)
    return {ours: gradients.get(theirs) for ours, theirs in _AS_GEMM.items()}


def _splits(call: Arguments) -> list[Split]:
    splits, layout = by_rows(*_ROWS)(call), call.get("layout")
    if layout != "concat":
        splits.append(along(0, "weight", "bias") | along(-1, "out", "pre_activation"))
    if call["bias"] is None and not gemm.is_activated(call["activation"], layout):
        splits.append(along(-1, "x", "weight"))
    return splits


LINEAR, GATED_LINEAR = (
    Operator(
        name,
        gradient=Gradient((gemm.GEMM_BACKWARD,), _save, _backward),
        selective=True,
        invariant_rows=("x",),
        rowwise=_ROWS,
        splits=_splits,
        autocast=("x", "weight"),
    )
    for name in ("linear", "gated_linear")
)


def _mlp_splits(call: Arguments) -> list[Split]:
    splits = by_rows("grad_out" if "grad_out" in call else "x", *_ROWS)(call)
    if call["layout"] != "concat" and call.get("down_bias") is None:
        hidden = along(0, "up", "up_bias") | along(-1, "down", "pre_activation")
        splits.append(hidden | along(None, "grad_down_bias"))
    return splits


_MLP_BACKWARD = Operator(
    "mlp_backward",
    dtype_options=tuple(f"{name}_dtype" for name in _MLP_INPUTS),
    splits=_mlp_splits,
    dense_rows=("grad_out",),
    invariant_rows=("grad_out", "x"),
)


def _mlp_save(frontend: Frontend[Any], call: Arguments) -> dict[str, Any]:
    options = ("activation", "layout", "gate_limit", "implementation", "batch_invariant")
    return {
        "x": call["x"] if wants(call, "up") else None,
        "pre_activation": call["pre_activation"]
        if wants(call, "x", "up", "down", "up_bias")
        else None,
        **{name: call[name] for name in ("up", "down", *options)},
        "inputs": gemm.wanted_inputs(frontend, call, _MLP_INPUTS),
    }


def _mlp_backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    arguments = {**saved, "grad_out": upstream["out"]}
    inputs = dict(arguments.pop("inputs"))
    dtypes = dict.fromkeys(_MLP_BACKWARD.dtype_options)
    dtypes |= {f"{name}_dtype": x.dtype for name, x in inputs.items()}
    rows = ("grad_out", "x", "pre_activation", "grad_x")
    results = frontend.call_on_rows(_MLP_BACKWARD, rows, **arguments, **dtypes)
    return {
        name: frontend.reshape(result, x.shape)
        for (name, x), result in zip(inputs.items(), results, strict=True)
    }


MLP = Operator(
    "mlp",
    gradient=Gradient((_MLP_BACKWARD,), _mlp_save, _mlp_backward),
    selective=True,
    invariant_rows=("x",),
    rowwise=_ROWS,
    splits=_mlp_splits,
    autocast=("x", "up", "down"),
)


def linear(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None = None,
    *,
    activation: PlainActivation | None = None,
    implementation: str | None = None,
    precision: Precision | None = None,
    tiling: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """activation(x @ weight.T + bias), in one kernel.

    Args:
        x, weight: [..., K] and [N, K], both bfloat16 or both float16 (on the CPU, or float32). The
            weight may also be quantised, and then has no gradient.
        bias: [N], in any of those dtypes.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        precision: "fp8" rounds x as `quantize_fp8` does, and multiplies in float8. It is for an
            int4 weight whose groups are a multiple of 128.
        tiling: a tile in place of the kernel's own choice, as in `gemm`.
        batch_invariant: whether a row must give the same bits in any batch, and its gradient too.

    Example:
        >>> x, weight, bias = torch.randn(3, 8), torch.randn(16, 8), torch.randn(16)
        >>> mg.linear(x, weight, bias, activation="gelu").shape
        torch.Size([3, 16])

    See docs/gemm.md#layers.
    """
    arguments = {
        "x": x,
        "bias": bias,
        "activation": optional_activation(activation),
        "implementation": implementation,
        "tiling": tiling,
        "batch_invariant": batch_invariant,
    }
    if isinstance(weight, QuantizedWeight):
        return quantized.product(frontend, weight, **arguments, precision=precision)
    quantized.refuse_precision("linear", precision)
    return frontend.call(LINEAR, **arguments, weight=weight)[0]


def gated_linear(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None = None,
    *,
    activation: Activation | None = "silu",
    layout: GateLayout = "concat",
    gate_limit: float | None = None,
    implementation: str | None = None,
    precision: Precision | None = None,
    tiling: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """activation(gate) * up, where x @ weight.T + bias holds the gates and the ups, in one kernel.

    Args:
        x, weight, bias, precision, tiling, batch_invariant: as in `linear`, with a weight of
            [2N, K] and a bias of [2N].
        activation: None is the identity.
        layout: the weight has N gate rows and then N up rows ("concat"), or each in turn
            ("interleaved").
        gate_limit: clamps the gates and the ups, as in `gemm`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> mg.gated_linear(torch.randn(3, 8), torch.randn(32, 8)).shape  # SwiGLU
        torch.Size([3, 16])

    See docs/gemm.md#layers.
    """
    arguments = {
        "x": x,
        "bias": bias,
        "activation": required_activation(activation),
        "gate_limit": gate_limit,
        "implementation": implementation,
        "tiling": tiling,
        "batch_invariant": batch_invariant,
    }
    if isinstance(weight, QuantizedWeight):
        # To that operator, None would mean no gate.
        return quantized.product(
            frontend, weight, **arguments, gate_layout=str(layout), precision=precision
        )
    quantized.refuse_precision("gated_linear", precision)
    return frontend.call(GATED_LINEAR, **arguments, weight=weight, layout=layout)[0]


def mlp(
    frontend: Frontend[Array],
    /,
    x: Array,
    up: Array | QuantizedWeight,
    down: Array | QuantizedWeight,
    *,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: Activation | None = "silu",
    layout: GateLayout | None = None,
    gate_limit: float | None = None,
    implementation: str | None = None,
    precision: Precision | None = None,
    tiling: str | None = None,
    down_tiling: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """`linear` with `up`, or given a layout `gated_linear`, and then `linear` with `down`.

    In training it keeps x and the pre-activation, and not the hidden layer. The activation's
    derivative is part of a product, so the backward pass has no element-wise kernel.

    Args:
        x: [..., K].
        up: [H, K], or with a layout [2H, K].
        down: [N, H]. If either weight is quantised, the two layers run and train apart.
        gate_limit: clamps the gates and the ups, as in `gemm`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        precision, batch_invariant: as in `linear`, for both products.
        tiling, down_tiling: as in `linear`, for each product.

    Example:
        >>> x, up, down = torch.randn(3, 8), torch.randn(32, 8), torch.randn(8, 16)
        >>> mg.mlp(x, up, down, layout="concat").shape
        torch.Size([3, 8])

    See docs/gemm.md#layers.
    """
    if isinstance(up, QuantizedWeight) or isinstance(down, QuantizedWeight):
        both: dict[str, Any] = {
            "implementation": implementation,
            "precision": precision,
            "batch_invariant": batch_invariant,
        }
        options: dict[str, Any] = both | {"activation": activation, "tiling": tiling}
        if layout is not None:
            hidden = gated_linear(
                frontend, x, up, up_bias, **options, layout=layout, gate_limit=gate_limit
            )
        elif gate_limit is None:
            hidden = linear(frontend, x, up, up_bias, **options)
        else:
            raise ValueError(f"[mlp] gate_limit: expected none without a layout, got {gate_limit}")
        return linear(frontend, hidden, down, down_bias, **both, tiling=down_tiling)
    quantized.refuse_precision("mlp", precision)
    return frontend.call(
        MLP,
        x=x,
        up=up,
        down=down,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=required_activation(activation),
        layout=layout,
        gate_limit=gate_limit,
        implementation=implementation,
        tiling=tiling,
        down_tiling=down_tiling,
        batch_invariant=batch_invariant,
    )[0]
