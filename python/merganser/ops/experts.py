"""The products of a mixture-of-experts layer."""

from typing import Any

from merganser._quantized_weight import QuantizedWeight
from merganser.ops import quantized
from merganser.ops.activations import Activation, optional_activation, required_activation
from merganser.ops.gemm import GateLayout, is_activated
from merganser.ops.quantized import Precision
from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    Split,
    shape_of,
    wants,
)
from merganser.ops.splits import along, by_rows

_MOE_INPUTS = ("x", "gate_up", "down", "weights", "gate_up_bias", "down_bias", "shared_weights")
_MOE_SCALES = ("gate_up_scales", "gate_up_tensor_scale", "down_scales", "down_tensor_scale")
# All their leading axes must merge into one.
_PER_TOKEN = ("x", "expert_ids", "weights", "shared_weights")


def _cast(frontend: Frontend[Any], array: Any, dtype: Any) -> Any:
    return array if array.dtype == dtype else frontend.sum_to(array, tuple(array.shape), dtype)


def _gradient(operator: Operator, constants: tuple[str, ...] = ()) -> Gradient:
    """With the output's gradient in the dtype of x."""
    plain = Gradient.of(operator)

    def backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
        grad_out = _cast(frontend, upstream["out"], saved["x"].dtype)
        return plain.backward(frontend, saved, {"out": grad_out})

    return Gradient((operator,), plain.save, backward, constants)


def _outer_save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    names = ("x", "y", "group_sizes", "row_indices", "implementation", "wanted")
    return {name: call[name] for name in names}


def _outer_backward(
    frontend: Frontend[Any], saved: Arguments, upstream: Arguments
) -> dict[str, Any]:
    """With the result's gradient as a weight, that of y is a layer's output, and that of x is what
    the layer's backward pass makes of y."""
    layer = {name: saved[name] for name in ("x", "group_sizes", "row_indices", "implementation")}
    layer["weight"] = _cast(frontend, upstream["out"], saved["x"].dtype)
    gradients = {}
    if wants(saved, "x"):
        rest = {
            "grad_out": saved["y"],
            "transpose_weight": False,
            "batch_invariant": False,
            "wanted": "x",
        }
        arguments = dict.fromkeys(GROUPED_GEMM_BACKWARD.names) | layer | rest
        [gradients["x"]] = frontend.call(GROUPED_GEMM_BACKWARD, **arguments)
    if wants(saved, "y"):
        gradients["y"] = grouped_gemm(frontend, **layer)
    return gradients


def _grouped_splits(call: Arguments) -> list[Split]:
    """Not by rows, whose groups are counted over all of them."""
    depth, columns = (2, 1) if call["transpose_weight"] else (1, 2)
    splits: list[Split] = []
    if call["gate_layout"] != "concat":
        splits.append(along(1, "out", "pre_activation", "bias") | {"weight": columns})
    is_linear = call["bias"] is None and not is_activated(call["activation"], call["gate_layout"])
    if is_linear or "grad_out" in call:
        splits.append({"x": 1, "weight": depth, "grad_bias": None})
    return splits


def _moe_splits(call: Arguments) -> list[Split]:
    tokens = by_rows(*_PER_TOKEN, "out")(call)
    if "wanted" in call and wants(call, *_MOE_INPUTS):  # What is saved has one axis of slots.
        return [{**split, "pre_activation": 0} for split in tokens[:1]]
    return tokens


GROUPED_GEMM_BACKWARD = Operator(
    "grouped_gemm_backward",
    selective=True,
    splits=_grouped_splits,
    dense_rows=("grad_out",),
    invariant_rows=("grad_out", "x"),
)
GROUPED_GEMM = Operator(
    "grouped_gemm",
    gradient=_gradient(GROUPED_GEMM_BACKWARD),
    dtype_options=("out_dtype",),
    selective=True,
    splits=_grouped_splits,
    invariant_rows=("x",),
    autocast=("x", "weight"),
)
GROUPED_GEMM_SCALED = Operator(
    "grouped_gemm_scaled",
    dtype_options=("out_dtype",),
    dense_rows=("x", "weight"),
    invariant_rows=("x",),
)
GROUPED_GEMM_ACTIVATION_GRADIENT = Operator(
    "grouped_gemm_activation_gradient", autocast=("x", "weight", "pre_activation")
)
GROUPED_OUTER = Operator(
    "grouped_outer",
    gradient=Gradient((GROUPED_GEMM_BACKWARD, GROUPED_GEMM), _outer_save, _outer_backward),
    dtype_options=("out_dtype",),
    selective=True,
    splits=lambda _: [{"x": 1, "out": 1}, {"y": 1, "out": 2}],
    autocast=("x", "y"),
)
MOE_BACKWARD = Operator(
    "moe_backward",
    selective=True,
    splits=_moe_splits,
    remade=("pre_activation",),
    invariant_rows=("grad_out", "x"),
    dense=("grad_out", *_PER_TOKEN),
)
MOE = Operator(
    "moe",
    gradient=_gradient(MOE_BACKWARD, _MOE_SCALES),
    selective=True,
    splits=_moe_splits,
    invariant_rows=("x",),
    dense=_PER_TOKEN,
    autocast=("x", "gate_up", "down"),
)
MOE_SCALED = Operator(
    "moe_scaled",
    splits=_moe_splits,
    dense_rows=("gate_up", "down"),
    invariant_rows=("x",),
    dense=_PER_TOKEN,
)


def grouped_gemm(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array | QuantizedWeight,
    group_sizes: Array,
    *,
    bias: Array | None = None,
    activation: Activation | None = None,
    row_indices: Array | None = None,
    gate_layout: GateLayout | None = None,
    gate_limit: float | None = None,
    transpose_weight: bool = False,
    x_scale: Array | None = None,
    weight_scale: Array | None = None,
    out_dtype: Any = None,
    tiling: str | None = None,
    implementation: str | None = None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
) -> Array:
    """activation(x[rows] @ weight[e] + bias[e]) for the rows of each group e.

    Args:
        x: [M, K] in bfloat16, float16 or float32.
        weight: [E, K, N] in x's dtype, or with `transpose_weight` [E, N, K]. A quantised one is
            always [E, N, K], and has no gradient.
        group_sizes: [E] in int32 or int64. The groups follow one another from row 0, and the rows
            past the last give zeros. A negative size, or a sum past M, makes the result NaN.
        bias: [E, N], in any of x's possible dtypes.
        row_indices: [M] in int32 or int64. Row i is then x[row_indices[i]], or zeros if that index
            is negative, and x may have any number of rows. An index past them gives NaN.
        gate_layout: the result is then activation(gate) * up, [M, N / 2], as in `gemm`.
        gate_limit: clamps the gates and the ups, as in `gemm`.
        x_scale, weight_scale: for x and a weight in float8_e4m3fn, which have no gradient. With K'
            for ceil(K / 128) and N' likewise, they are [M, K'] and [E, K', N'] in float32, or
            with `transpose_weight` [E, N', K']. An operand that is not contiguous along K is then
            copied first.
        out_dtype: bfloat16, float16 or float32. By default x's, and for float8 bfloat16.
        tiling: a tile in place of the kernel's own choice, as in `gemm`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        precision, batch_invariant: as in `linear`.

    Example:
        >>> x, weight = torch.ones(4, 1), torch.tensor([[[2.0]], [[3.0]]])
        >>> mg.grouped_gemm(x, weight, torch.tensor([1, 2])).flatten()
        tensor([2., 3., 3., 0.])

    See docs/experts.md#grouped_gemm.
    """
    arguments: dict[str, Any] = {
        "x": x,
        "group_sizes": group_sizes,
        "bias": bias,
        "row_indices": row_indices,
        "activation": optional_activation(activation),
        "gate_layout": gate_layout,
        "gate_limit": gate_limit,
        "out_dtype": out_dtype,
        "tiling": tiling,
        "implementation": implementation,
        "batch_invariant": batch_invariant,
    }
    is_scaled = x_scale is not None or weight_scale is not None
    if isinstance(weight, QuantizedWeight):
        if is_scaled:
            raise ValueError(
                "[grouped_gemm] weight: a quantised one takes no x_scale or weight_scale"
            )
        return quantized.product(frontend, weight, **arguments, precision=precision)
    quantized.refuse_precision("grouped_gemm", precision)
    arguments |= {"weight": weight, "transpose_weight": transpose_weight}
    if not is_scaled:
        return frontend.call(GROUPED_GEMM, **arguments)[0]
    # As in scaled_gemm, the kernels take [E, N, K]. A wrong shape stays, for the error to quote.
    if not transpose_weight and shape_of(weight)[1:-1] == shape_of(x)[1:] != ():
        arguments |= {"weight": arguments["weight"].mT, "transpose_weight": True}
    return frontend.call(
        GROUPED_GEMM_SCALED,
        **arguments,
        x_scale=x_scale,
        weight_scale=weight_scale,
        transpose_weight_scale=transpose_weight,
    )[0]


def grouped_gemm_activation_gradient(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array,
    group_sizes: Array,
    pre_activation: Array,
    *,
    activation: Activation | None = None,
    gate_layout: GateLayout | None = None,
    gate_limit: float | None = None,
    row_scale: Array | None = None,
    row_indices: Array | None = None,
    transpose_weight: bool = False,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """Takes the grouped product as the gradient of row_scale * activation(pre_activation), and
    carries it back. It is a piece of a backward pass, and has none itself.

    Args:
        x, weight, group_sizes, row_indices, transpose_weight: as in `grouped_gemm`.
        pre_activation: [M, N] in x's dtype, or with a gate_layout [M, 2N].
        activation, gate_layout, gate_limit: as in `gemm`.
        row_scale: [M], in any of x's possible dtypes; 1 by default.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        The gradient of pre_activation, row_scale * activation(pre_activation), and in float32 the
        gradient of row_scale.

    Example:
        >>> x, weight, z = torch.randn(3, 8), torch.randn(2, 8, 4), torch.randn(3, 4)
        >>> grad_z, hidden, grad_scale = mg.grouped_gemm_activation_gradient(
        ...     x, weight, torch.tensor([1, 2]), z, activation="relu"
        ... )
        >>> torch.equal(hidden, z.relu())
        True

    See docs/experts.md#grouped_gemm_activation_gradient.
    """
    gradient, activated, grad_row_scale = frontend.call(
        GROUPED_GEMM_ACTIVATION_GRADIENT,
        x=x,
        weight=weight,
        group_sizes=group_sizes,
        pre_activation=pre_activation,
        activation=optional_activation(activation),
        gate_layout=gate_layout,
        gate_limit=gate_limit,
        row_scale=row_scale,
        row_indices=row_indices,
        transpose_weight=transpose_weight,
        implementation=implementation,
    )
    return gradient, activated, grad_row_scale


def grouped_outer(
    frontend: Frontend[Array],
    /,
    x: Array,
    y: Array,
    group_sizes: Array,
    *,
    row_indices: Array | None = None,
    out_dtype: Any = None,
    tiling: str | None = None,
    implementation: str | None = None,
) -> Array:
    """x[rows].T @ y[rows] for the rows of each group, as [E, K, N]. An empty group gives zeros.

    Args:
        x: [M, K] in bfloat16, float16 or float32.
        y: [M, N] in x's dtype.
        group_sizes, row_indices: as in `grouped_gemm`. The indices apply to x alone.
        out_dtype: any of x's possible dtypes; by default x's.
        tiling: a tile in place of the kernel's own choice, as in `gemm`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> x, y = torch.ones(3, 1), torch.tensor([[1.0], [2.0], [3.0]])
        >>> mg.grouped_outer(x, y, torch.tensor([1, 0, 2])).flatten()
        tensor([1., 0., 5.])

    See docs/experts.md#grouped_outer.
    """
    return frontend.call(
        GROUPED_OUTER,
        x=x,
        y=y,
        group_sizes=group_sizes,
        row_indices=row_indices,
        out_dtype=out_dtype,
        tiling=tiling,
        implementation=implementation,
    )[0]


def moe(
    frontend: Frontend[Array],
    /,
    x: Array,
    gate_up: Array | QuantizedWeight,
    down: Array | QuantizedWeight,
    expert_ids: Array,
    weights: Array,
    *,
    activation: Activation | None = "silu",
    gate_limit: float | None = None,
    gate_up_scale: Array | None = None,
    down_scale: Array | None = None,
    implementation: str | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    gate_layout: GateLayout = "concat",
    shared_weights: Array | None = None,
    precision: Precision | None = None,
    tiling: str | None = None,
    down_tiling: str | None = None,
    batch_invariant: bool = False,
) -> Array:
    """For each token, the weighted sum of its experts' gated MLPs.

    Args:
        x: [..., D] in bfloat16, float16 or float32.
        gate_up: [E, 2I, D] in x's dtype. E is at most 4096.
        down: [E, D, I] in x's dtype. Either weight may be quantised, and then has no gradient.
        expert_ids: [..., K] in int32 or int64. A slot whose id is negative is dropped, and an
            id of E or more makes its token NaN.
        weights: [..., K], in any of x's possible dtypes.
        activation: None is the identity.
        gate_limit: clamps the gates and the ups, as in `gemm`.
        gate_up_scale, down_scale: for gate_up and down in float8_e4m3fn, a scale for each expert,
            each row or each block of 128 x 128, in float32 or as uint8 exponents. With blocks,
            concatenated gates are a multiple of 128. x and the hidden layer are quantised with a
            scale for each 128 of a row, and there is no gradient.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        gate_up_bias, down_bias: [E, 2I] and [E, D], in any of x's possible dtypes. The weights
            multiply down_bias too.
        gate_layout: gate_up has I gate rows and then I up rows ("concat"), or each in turn
            ("interleaved").
        shared_weights: [..., S]. Every token then also takes the last S experts, with these
            weights.
        precision: as in `linear`, for both products.
        tiling, down_tiling: as in `grouped_gemm`, for each product.
        batch_invariant: whether a token must give the same bits in any batch, and its gradient too.

    Example:
        >>> x, gate_up, down = torch.randn(3, 8), torch.randn(4, 32, 8), torch.randn(4, 8, 16)
        >>> weights, expert_ids = mg.route(torch.randn(3, 4), 2)  # 2 of 4 experts for each token
        >>> mg.moe(x, gate_up, down, expert_ids, weights).shape
        torch.Size([3, 8])

    See docs/experts.md#moe.
    """
    arguments: dict[str, Any] = {
        "x": x,
        "expert_ids": expert_ids,
        "weights": weights,
        "shared_weights": shared_weights,
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
        "activation": required_activation(activation),
        "gate_layout": gate_layout,
        "gate_limit": gate_limit,
        "implementation": implementation,
        "tiling": tiling,
        "down_tiling": down_tiling,
        "batch_invariant": batch_invariant,
    }
    if gate_up_scale is None and down_scale is None:
        arguments |= quantized.operands_of(gate_up, "gate_up") | quantized.operands_of(down, "down")
        return frontend.call(MOE, **arguments, precision=precision)[0]
    quantized.refuse_precision("moe", precision)
    arguments |= {"gate_up": gate_up, "down": down}
    return frontend.call(
        MOE_SCALED, **arguments, gate_up_scale=gate_up_scale, down_scale=down_scale
    )[0]
