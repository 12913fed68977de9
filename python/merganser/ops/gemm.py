"""The general matrix product, and the backward pass that the linear layers share with it."""

from typing import Annotated, Any, Literal

from merganser.ops.activations import Activation, optional_activation
from merganser.ops.shapes import Output
from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    PairIf,
    Split,
    shape_of,
    wants,
)
from merganser.ops.splits import along, unless_broadcast

GateLayout = Literal["concat", "interleaved"]

_DIFFERENTIABLE = ("a", "b", "c", "bias")
_LIKE_ROWS = ("grad_out", "grad_pre_activation", "pre_activation")
_MERGED = (*_LIKE_ROWS, "a", "row_scale", "grad_a", "grad_c")


def is_activated(activation: str | None, gate_layout: str | None) -> bool:
    """Whether the backward pass needs the pre-activation."""
    return activation not in (None, "identity") or gate_layout is not None


def wanted_inputs(
    frontend: Frontend[Any], call: Arguments, names: tuple[str, ...]
) -> tuple[tuple[str, Output], ...]:
    """What a backward pass must know of the inputs whose gradients it makes."""
    return tuple(
        (name, Output(tuple(call[name].shape), frontend.dtype_name(call[name].dtype)))
        for name in names
        if call[name] is not None and wants(call, name)
    )


def _splits(call: Arguments) -> list[Split]:
    """Of the product and of its backward pass, which has no `c` and may lack `a` or `b`."""
    backward = "grad_out" in call
    rank = max([len(shape_of(call.get(name))) for name in ("a", "b", "c", "grad_out")])
    rows, depth_of_a = (-1, -2) if call["transpose_a"] else (-2, -1)
    depth_of_b, columns = (-1, -2) if call["transpose_b"] else (-2, -1)

    def like_sums(axis: int) -> dict[str, int | None]:
        results = along(axis, "out", "pre_activation", "activated", "grad_c")
        return results | unless_broadcast(call, axis, "c")

    splits: list[Split] = [
        like_sums(axis)
        | along(axis, "grad_a", "grad_b")
        | unless_broadcast(call, axis, "a", "b")
        | {"row_scale": axis + 1}
        for axis in range(-rank, -2)
    ]
    splits.append(like_sums(-2) | {"a": rows, "row_scale": -1})
    if call["gate_layout"] != "concat":
        splits.append(like_sums(-1) | {"b": columns, "bias": 0, "column_scale": 0})
    added = any(call.get(name) is not None for name in ("c", "bias", "out", "pre_activation"))
    if backward or not (added or is_activated(call["activation"], call["gate_layout"])):
        splits.append({"a": depth_of_a, "b": depth_of_b} | along(None, "grad_c", "grad_bias"))
    return splits


GEMM_BACKWARD = Operator(
    "gemm_backward",
    dtype_options=tuple(f"{name}_dtype" for name in _DIFFERENTIABLE),
    dense_rows=_LIKE_ROWS,
    invariant_rows=("grad_out", "a"),
    dense=("row_scale",),
    rowwise=(*_LIKE_ROWS, "row_scale", "grad_a", "grad_b", "grad_c"),
    broadcast=("a", "b"),
    splits=_splits,
)


def save(frontend: Frontend[Any], call: Arguments) -> dict[str, Any]:
    """Each operand is kept only for the other's gradient."""
    options = (
        "alpha",
        "beta",
        "activation",
        "gate_layout",
        "gate_limit",
        "transpose_a",
        "transpose_b",
        "batch_invariant",
    )
    activated = is_activated(call["activation"], call["gate_layout"])
    return {
        "a": call["a"] if wants(call, "b") else None,
        "b": call["b"] if wants(call, "a") else None,
        "pre_activation": call["pre_activation"] if activated else None,
        **{name: call[name] for name in ("row_scale", "column_scale", *options, "implementation")},
        "inputs": wanted_inputs(frontend, call, _DIFFERENTIABLE),
        "returned_pre_activation": call["return_pre_activation"],
        # Then batches are just further rows, and one product sums the gradient of b over them.
        "batches_are_rows": call["b"].ndim == 2
        and (call["out"].ndim < 3 or not call["transpose_a"])
        and call["a"].shape[:-2] == call["out"].shape[:-2],
    }


def backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    arguments = dict(saved)
    inputs = dict(arguments.pop("inputs"))
    grad_out = upstream["out"]
    further = upstream["pre_activation"] if arguments.pop("returned_pre_activation") else None
    arguments |= {"grad_out": grad_out, "grad_pre_activation": further}
    batch = tuple(grad_out.shape[:-2])
    # Each gradient's shape before any broadcast is undone.
    unsummed = {name: (*batch, *inputs[name].shape[-2:]) for name in ("a", "b") if name in inputs}
    if "c" in inputs:
        unsummed["c"] = tuple((saved["pre_activation"] if saved["gate_layout"] else grad_out).shape)

    batches_are_rows = arguments.pop("batches_are_rows")
    if batches_are_rows:
        unsummed.pop("b", None)

    gradients = {}
    passes_through = further is None and saved["pre_activation"] is None and saved["beta"] == 1
    if passes_through and "c" in inputs:
        gradients["c"] = frontend.sum_to(grad_out, *inputs.pop("c"))
    summed = [
        name for name in inputs if unsummed.get(name, inputs[name].shape) != inputs[name].shape
    ]
    dtypes = dict.fromkeys(GEMM_BACKWARD.dtype_options) | {
        f"{name}_dtype": "float32" if name in summed else x.dtype for name, x in inputs.items()
    }
    if not inputs:
        return gradients
    if batches_are_rows:
        results = frontend.call_on_rows(GEMM_BACKWARD, _MERGED, **arguments, **dtypes)
    else:
        results = frontend.call(GEMM_BACKWARD, **arguments, **dtypes)
    for (name, x), result in zip(inputs.items(), results, strict=True):
        whole = frontend.reshape(result, unsummed.get(name, x.shape))
        gradients[name] = frontend.sum_to(whole, *x) if name in summed else whole
    return gradients


GEMM = Operator(
    "gemm",
    gradient=Gradient((GEMM_BACKWARD,), save, backward, constants=("row_scale", "column_scale")),
    dtype_options=("out_dtype", "pre_activation_dtype"),
    switches=("return_pre_activation",),
    selective=True,
    invariant_rows=("a",),
    rowwise=("row_scale", "out", "pre_activation"),
    broadcast=("a", "b", "c"),
    splits=_splits,
    autocast=("a", "b"),
)

GEMM_INTO = Operator(
    "gemm_into",
    invariant_rows=("a",),
    rowwise=("row_scale", "out"),
    broadcast=("a", "b", "c"),
    splits=_splits,
    autocast=("a", "b"),
)


GEMM_ACTIVATION_GRADIENT = Operator(
    "gemm_activation_gradient",
    dtype_options=("out_dtype", "activated_dtype"),
    rowwise=("pre_activation", "grad_pre_activation", "activated"),
    broadcast=("a", "b"),
    splits=_splits,
    autocast=("a", "b"),
)


def gemm(
    frontend: Frontend[Array],
    /,
    a: Array,
    b: Array,
    *,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    bias: Array | None = None,
    activation: Activation | None = None,
    out_dtype: Any = None,
    out: Array | None = None,
    row_scale: Array | None = None,
    column_scale: Array | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    gate_layout: GateLayout | None = None,
    gate_limit: float | None = None,
    return_pre_activation: bool = False,
    pre_activation_dtype: Any = None,
    tiling: str | None = None,
    implementation: str | None = None,
    batch_invariant: bool = False,
) -> Annotated[Array | tuple[Array, Array], PairIf("return_pre_activation")]:
    """A matrix product and its epilogue, in one kernel and in float32:

        z = alpha * row_scale * column_scale * (a @ b) + beta * c + bias,  out = activation(z)

    Args:
        a, b: [..., M, K] and [..., K, N] with any strides, both bfloat16 or both float16 (on the
            CPU, or float32). Every other tensor may have any of those dtypes.
        c: broadcasts to [..., M, N], and is not read if beta is 0. The leading axes of a, b and c
            broadcast together.
        bias, column_scale: [N].
        row_scale: [..., M]. The scales are constants, and have no gradient.
        out_dtype: that of a by default.
        out: where to write, with any strides. It may be c, and overlaps nothing else. Such a call
            has no gradient.
        transpose_a, transpose_b: a is [..., K, M], or b is [..., N, K]. It costs nothing, but
            for a copy of a under `batch_invariant`.
        gate_layout: z holds gates and then ups ("concat"), or each in turn ("interleaved"), and
            out = activation(gate) * up has N / 2 columns.
        gate_limit: with a limit L, the activation takes min(gate, L) and clamp(up, -L, L), and a
            clamped element has no gradient. None is 7 for "swiglu_oai", as in gpt-oss, and
            otherwise no limit. `math.inf` turns it off.
        pre_activation_dtype: of z, where it is returned or kept for the backward pass; that of out
            by default.
        tiling: a GPU kernel's tile, such as "128x256", which on sm90 a cluster's blocks along M, N
            and K may follow, as in "128x256:2x1x1". By default a cost model chooses.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        batch_invariant: whether a row must give the same bits in any batch, and its gradient too.

    Returns:
        out, or (out, z) with `return_pre_activation`.

    Example:
        >>> a, b = torch.ones(1, 3), torch.ones(3, 2)
        >>> mg.gemm(a, b, bias=torch.tensor([1.0, -5.0]), activation="relu")
        tensor([[4., 0.]])

    See docs/gemm.md.
    """
    if batch_invariant and transpose_a and len(shape_of(a)) > 1:  # It needs contiguous rows.
        given: Any = a
        a, transpose_a = given.mT, False
    arguments: dict[str, Any] = {
        "a": a,
        "b": b,
        "c": c,
        "bias": bias,
        "row_scale": row_scale,
        "column_scale": column_scale,
        "alpha": alpha,
        "beta": beta,
        "activation": optional_activation(activation),
        "gate_layout": gate_layout,
        "gate_limit": gate_limit,
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "tiling": tiling,
        "implementation": implementation,
        "batch_invariant": batch_invariant,
    }
    if out is None:
        results = frontend.call(
            GEMM,
            **arguments,
            out_dtype=out_dtype,
            pre_activation_dtype=pre_activation_dtype,
            return_pre_activation=return_pre_activation,
        )
        return (results[0], results[1]) if return_pre_activation else results[0]

    if return_pre_activation:
        raise NotImplementedError("[gemm] return_pre_activation: not supported with `out`")
    if out_dtype is not None and hasattr(out, "dtype"):
        expected, got = frontend.dtype_name(out.dtype), frontend.dtype_name(out_dtype)
        if got != expected:
            raise ValueError(f"[gemm] out_dtype: expected {expected}, as out has, got {got}")
    written = frontend.call(GEMM_INTO, **arguments, out=out)[0]
    return written if frontend.returns_updated else out


def gemm_activation_gradient(
    frontend: Frontend[Array],
    /,
    a: Array,
    b: Array,
    pre_activation: Array,
    *,
    activation: Activation | None = None,
    gate_layout: GateLayout | None = None,
    gate_limit: float | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: Any = None,
    activated_dtype: Any = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Takes a @ b as the gradient of activation(pre_activation), and carries it through the
    activation in the product's epilogue. It is a piece of a backward pass, and has none itself.

    Args:
        a, b, activation, gate_layout, gate_limit, transpose_a, transpose_b: as in `gemm`.
        pre_activation: [..., M, N], or with a gate_layout [..., M, 2N].
        out_dtype, activated_dtype: of the two results; that of pre_activation by default.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        The gradient of pre_activation, and activation(pre_activation).

    Example:
        >>> a, b, z = torch.ones(1, 3), torch.ones(3, 2), torch.tensor([[2.0, -2.0]])
        >>> mg.gemm_activation_gradient(a, b, z, activation="relu")
        (tensor([[3., 0.]]), tensor([[2., 0.]]))

    See docs/gemm.md#training.
    """
    gradient, activated = frontend.call(
        GEMM_ACTIVATION_GRADIENT,
        a=a,
        b=b,
        pre_activation=pre_activation,
        activation=optional_activation(activation),
        gate_layout=gate_layout,
        gate_limit=gate_limit,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        out_dtype=out_dtype,
        activated_dtype=activated_dtype,
        implementation=implementation,
    )
    return gradient, activated
