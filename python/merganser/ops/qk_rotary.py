"""What lies between a layer's projections and its attention, in one launch."""

from typing import Any

from merganser.ops.norm import RMS_NORM
from merganser.ops.paged import in_one_batch, scale_arguments
from merganser.ops.rotary import ANGLES, ROTARY_EMBEDDING, splits_with_angles
from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    TorchOrJax,
    gradients_from,
    served_with_pools,
    shape_of,
)
from merganser.ops.splits import along

assert RMS_NORM.gradient
[_NORM_BACKWARD] = RMS_NORM.gradient.operators
_NORM_OPTIONS = ("eps", "weight_offset", "implementation")
_ROWS = ("q", "k", "v", "cos", "sin", "q_weight", "k_weight")


def _save(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    saved = {name: call[name] for name in (*ANGLES, *_NORM_OPTIONS, "q_weight", "k_weight")}
    normalized = {name: call[name] for name in "qk" if call[f"{name}_weight"] is not None}
    return saved | normalized | {"k_shape": shape_of(call["k"])}


def _backward(frontend: Frontend[Any], saved: Arguments, upstream: Arguments) -> dict[str, Any]:
    """Those of the rotation and of the norm, for q and for k."""
    angles = {name: saved[name] for name in (*ANGLES, "implementation")}
    norm = dict.fromkeys(_NORM_BACKWARD.names) | {name: saved[name] for name in _NORM_OPTIONS}
    norm |= {"gate_activation": "silu", "batch_invariant": False}
    gradients = {}
    for name in "qk":
        given, weight = upstream[f"{name}_out"], saved[f"{name}_weight"]
        if given is None:
            given = frontend.broadcast_to(upstream["q_out"][..., :0].sum(), saved["k_shape"])
        [gradients[name]] = frontend.call(ROTARY_EMBEDDING, x=given, inverse=True, **angles)
        if weight is not None:
            own = {"x": saved[name], "weight": weight, "grad_out": gradients[name]}
            found = gradients_from(frontend, _NORM_BACKWARD, **norm | own)
            gradients |= {name: found["x"], f"{name}_weight": found["weight"]}
    return gradients


ROTARY_EMBEDDING_QK = Operator(
    "rotary_embedding_qk",
    gradient=Gradient((ROTARY_EMBEDDING, _NORM_BACKWARD), _save, _backward, ("cos", "sin")),
    splits=lambda call: splits_with_angles(call, "q", "k", "q_out", "k_out"),
    aligned_rows=_ROWS,
)
ROTARY_EMBEDDING_APPEND = Operator(
    "rotary_embedding_append",
    splits=lambda _: [along(2, "q", "k", "v", "k_cache", "v_cache", "q_out")],
    aligned_rows=_ROWS,
)


def rotary_embedding_qk(
    frontend: Frontend[Array],
    /,
    q: Array,
    k: Array,
    cos: Array,
    sin: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    offset: int = 0,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """`rotary_embedding` of q and k in one launch, after an optional `rms_norm` of each head.

    On a GPU, D and R are multiples of 16, D is at most 512, and the offset is a multiple of 8.

    Args:
        q: [B, T, H, D] or [T, H, D] in bfloat16, float16 or float32.
        k: the same, with any number of heads.
        q_weight, k_weight: [D]. With one, those heads are normalised first.
        eps, weight_offset: as in `rms_norm`.
        cos, sin, positions, interleaved, offset, implementation: as in `rotary_embedding`.

    Example:
        >>> q, k = torch.tensor([[[3.0, 4.0]]]), torch.tensor([[[1.0, 2.0]]])
        >>> cos, sin = torch.zeros(1, 1), torch.ones(1, 1)  # a quarter turn
        >>> mg.rotary_embedding_qk(q, k, cos, sin, q_weight=torch.ones(2))
        (tensor([[[-1.1314,  0.8485]]]), tensor([[[-2.,  1.]]]))

    See docs/rotary.md#with-the-norm-and-the-cache.
    """
    flat = len(shape_of(q)) == 3
    q_out, k_out = frontend.call(
        ROTARY_EMBEDDING_QK,
        **in_one_batch(frontend, flat, q=q, k=k),
        cos=cos,
        sin=sin,
        positions=positions,
        q_weight=q_weight,
        k_weight=k_weight,
        interleaved=interleaved,
        offset=offset,
        eps=eps,
        weight_offset=weight_offset,
        implementation=implementation,
    )
    if flat:
        return frontend.reshape(q_out, shape_of(q)), frontend.reshape(k_out, shape_of(k))
    return q_out, k_out


def rotary_embedding_append(
    frontend: Frontend[Array],
    /,
    q: Array,
    k: Array,
    v: Array,
    cos: Array,
    sin: Array,
    k_cache: Array,
    v_cache: Array,
    slot_mapping: Array,
    *,
    positions: Array | None = None,
    interleaved: bool = False,
    offset: int = 0,
    q_weight: Array | None = None,
    k_weight: Array | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    k_scale: float | Array = 1.0,
    v_scale: float | Array = 1.0,
    implementation: str | None = None,
) -> TorchOrJax[Array, tuple[Array, Array, Array]]:
    """`rotary_embedding_qk` and then `append_to_cache`, in one launch. It has no gradient.

    The arguments are those of the two functions. On a GPU, DV has the limits of D.

    Returns:
        The queries. PyTorch updates the caches in place, and JAX returns (q, k_cache, v_cache).

    Example:
        >>> q, k, v = torch.ones(3, 1, 1, 2)  # T = H = 1, D = 2
        >>> k_cache, v_cache = torch.zeros(2, 3, 16, 1, 2)
        >>> cos, sin, slots = torch.zeros(1, 1), torch.ones(1, 1), torch.tensor([19])
        >>> mg.rotary_embedding_append(q, k, v, cos, sin, k_cache, v_cache, slots)
        tensor([[[-1.,  1.]]])
        >>> k_cache[1, 3]
        tensor([[-1.,  1.]])

    See docs/rotary.md#with-the-norm-and-the-cache.
    """
    flat = len(shape_of(q)) == 3
    q_out, *caches = frontend.call(
        ROTARY_EMBEDDING_APPEND,
        **in_one_batch(frontend, flat, q=q, k=k, v=v, slot_mapping=slot_mapping),
        cos=cos,
        sin=sin,
        k_cache=k_cache,
        v_cache=v_cache,
        positions=positions,
        q_weight=q_weight,
        k_weight=k_weight,
        interleaved=interleaved,
        offset=offset,
        eps=eps,
        weight_offset=weight_offset,
        **scale_arguments(frontend.array_types, k_scale=k_scale, v_scale=v_scale),
        implementation=implementation,
    )
    return served_with_pools(
        frontend, [frontend.reshape(q_out, shape_of(q)) if flat else q_out, *caches]
    )
