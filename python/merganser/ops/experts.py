"""The products of a mixture-of-experts layer."""

from typing import Any

from merganser.ops.gemm import Activation, GateLayout, is_activated
from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, Output, wants

_GROUPED_INPUTS = ("x", "weight", "bias")
_MOE_INPUTS = ("x", "gate_up", "down", "weights")
_PER_TOKEN = ("x", "expert_ids", "weights")  # All their leading axes must merge into one.


def _size(array: Any, axis: int) -> Any:
    """Zero if it has no such axis, which the library then reports."""
    return array.shape[axis] if axis < array.ndim else 0


def _gradients(call: Arguments, inputs: tuple[str, ...]) -> dict[str, Output]:
    return {
        f"grad_{name}": Output(tuple(call[name].shape), call[name].dtype)
        for name in inputs
        if call[name] is not None and wants(call, name)
    }


def _gradient(operator: Operator) -> Gradient:
    """For a backward operator that takes the forward one's arguments and outputs by name."""

    def save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
        return {name: call.get(name) for name in operator.names if name != "grad_out"}

    def backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
        arguments = {**saved, "grad_out": upstream["out"]}
        names = [name.removeprefix("grad_") for name in operator.outputs(arguments)]
        return dict(zip(names, frontend.call(operator, **arguments), strict=True))

    return Gradient((operator,), save, backward)


def _grouped_outputs(call: Arguments) -> dict[str, Output]:
    x, indices, layout = call["x"], call["row_indices"], call["gate_layout"]
    rows = _size(x if indices is None else indices, 0)
    columns = _size(call["weight"], 1 if call["transpose_weight"] else 2)
    outputs = {"out": Output((rows, columns if layout is None else columns // 2), x.dtype)}
    if is_activated(call["activation"], layout) and wants(call, *_GROUPED_INPUTS):
        outputs["pre_activation"] = Output((rows, columns), x.dtype)
    return outputs


def _moe_outputs(call: Arguments) -> dict[str, Output]:
    x = call["x"]
    slots = 1
    for size in call["expert_ids"].shape:
        slots *= size
    outputs = {"out": Output(tuple(x.shape), x.dtype)}
    if wants(call, "x", "gate_up", "down"):
        outputs["pre_activation"] = Output((slots, _size(call["gate_up"], 1)), x.dtype)
    if wants(call, "weights"):
        outputs["expert_out"] = Output((slots, *x.shape[-1:]), x.dtype)
    return outputs


GROUPED_GEMM_BACKWARD = Operator(
    "grouped_gemm_backward",
    lambda call: _gradients(call, _GROUPED_INPUTS),
    selective=True,
    dense_rows=("grad_out",),
)
GROUPED_GEMM = Operator(
    "grouped_gemm",
    _grouped_outputs,
    gradient=_gradient(GROUPED_GEMM_BACKWARD),
    selective=True,
    autocast=("x", "weight"),
)
MOE_BACKWARD = Operator(
    "moe_backward",
    lambda call: _gradients(call, _MOE_INPUTS),
    selective=True,
    dense=("grad_out", *_PER_TOKEN),
)
MOE = Operator(
    "moe",
    _moe_outputs,
    gradient=_gradient(MOE_BACKWARD),
    selective=True,
    dense=_PER_TOKEN,
    autocast=("x", "gate_up", "down"),
)


def grouped_gemm(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array,
    group_sizes: Array,
    *,
    bias: Array | None = None,
    activation: Activation | None = None,
    row_indices: Array | None = None,
    gate_layout: GateLayout | None = None,
    transpose_weight: bool = False,
    tiling: str | None = None,
    implementation: str | None = None,
) -> Array:
    """activation(x[rows] @ weight[e] + bias[e]) for the rows of each group e. CPU only so far.

    Args:
        x: [M, K] in bfloat16, float16 or float32.
        weight: [E, K, N] in x's dtype, or with `transpose_weight` [E, N, K].
        group_sizes: [E] in int32 or int64. The groups follow one another from row 0, and the rows
            past the last give zeros.
        bias: [E, N], in any of x's possible dtypes.
        row_indices: [M] in int32 or int64. Row i is then x[row_indices[i]], or zeros if that index
            is negative, and x may have any number of rows.
        gate_layout: the result is then activation(gate) * up, [M, N / 2], as in `gemm`.
        tiling: a tile in place of the kernel's own choice, as in `gemm`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
    """
    return frontend.call(
        GROUPED_GEMM,
        x=x,
        weight=weight,
        group_sizes=group_sizes,
        bias=bias,
        row_indices=row_indices,
        activation=activation,
        gate_layout=gate_layout,
        transpose_weight=transpose_weight,
        tiling=tiling,
        implementation=implementation,
    )[0]


def moe(
    frontend: Frontend[Array],
    /,
    x: Array,
    gate_up: Array,
    down: Array,
    expert_ids: Array,
    weights: Array,
    *,
    activation: Activation | None = "silu",
    implementation: str | None = None,
) -> Array:
    """For each token, the weighted sum of its experts' gated MLPs. CPU only so far.

    Args:
        x: [..., D] in bfloat16, float16 or float32.
        gate_up: [E, 2I, D] in x's dtype, with I gate rows and then I up rows. E is at most 4096.
        down: [E, D, I] in x's dtype.
        expert_ids: [..., K] in int32 or int64. A slot whose id is negative is dropped.
        weights: [..., K], in any of x's possible dtypes.
        activation: None is the identity.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
    """
    return frontend.call(
        MOE,
        x=x,
        gate_up=gate_up,
        down=down,
        expert_ids=expert_ids,
        weights=weights,
        activation="identity" if activation is None else activation,
        implementation=implementation,
    )[0]
