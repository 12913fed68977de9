"""Residual connections of several streams: hyper-connections and attention residuals."""

from collections.abc import Callable
from typing import Any

from merganser.ops.spec import Arguments, Array, Frontend, Gradient, Operator, Split, shape_of
from merganser.ops.splits import along


def _by_tokens(*names: str) -> Callable[[Arguments], list[Split]]:
    """The first is [..., S, D]."""
    return lambda call: [along(axis, *names) for axis in range(len(shape_of(call[names[0]])) - 2)]


def _define(
    name: str,
    of_tokens: tuple[str, ...],
    dense: tuple[str, ...],
    save: Callable[[Frontend[Any], Arguments], dict[str, Any]] | None = None,
    residuals: tuple[str, ...] = (),
) -> Operator:
    shared: dict[str, Any] = {
        "dense_rows": (of_tokens[0], "grad_out"),
        "dense": (*dense, "grad_x", "grad_post", "grad_mix"),
        "rowwise": (*of_tokens, *(f"grad_{each}" for each in of_tokens)),
        "splits": _by_tokens(*of_tokens),
    }
    gradient = Gradient.of(Operator(f"{name}_backward", **shared), save)
    return Operator(name, gradient=gradient, residuals=residuals, **shared)


def _save_read(_: Frontend[Any], call: Arguments) -> dict[str, Any]:
    kept = ("streams", "weight", "scale", "bias", "statistics", "eps", "norm_eps", "iterations")
    variant = "sm80" if call["implementation"] == "sm90" else call["implementation"]
    return {name: call[name] for name in kept} | {"implementation": variant}


HYPER_CONNECTION_READ = _define(
    "hyper_connection_read",
    ("streams", "x", "post", "mix", "statistics"),
    ("weight", "statistics"),
    _save_read,
    residuals=("statistics",),
)
HYPER_CONNECTION_WRITE = _define(
    "hyper_connection_write", ("streams", "y", "post", "mix", "out"), ("y", "post", "mix")
)
ATTENTION_RESIDUAL = _define("attention_residual", ("sources", "x"), ("weight",))


def hyper_connection_read(
    frontend: Frontend[Array],
    /,
    streams: Array,
    weight: Array,
    scale: Array,
    bias: Array,
    *,
    eps: float = 1e-6,
    iterations: int = 20,
    norm_eps: float | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """A layer's input from four residual streams, by DeepSeek-V4's hyper-connections (mHC).

    Args:
        streams: [..., 4, D] in bfloat16, float16 or float32.
        weight: [24, 4 D] in float32. It gives 4 logits for pre, 4 for post and 16 for mix.
        scale: [3], one for each kind of logit.
        bias: [24].
        eps: added to pre, to the softmax of mix, and to each sum in Sinkhorn's algorithm.
        iterations: of that algorithm, from 1 to 128.
        norm_eps: that of the streams' RMSNorm; `eps` by default.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        (x, post, mix). x is [..., D] in the streams' dtype. post is [..., 4] and mix [..., 4, 4],
        in float32, for `hyper_connection_write`.

    Example:
        >>> streams, weight = torch.ones(1, 4, 2), torch.zeros(24, 8)
        >>> x, post, mix = mg.hyper_connection_read(streams, weight, torch.ones(3), torch.zeros(24))
        >>> x, post
        (tensor([[2.0000, 2.0000]]), tensor([[1., 1., 1., 1.]]))

    See docs/streams.md#hyper-connections.
    """
    x, post, mix, _ = frontend.call(
        HYPER_CONNECTION_READ,
        streams=streams,
        weight=weight,
        scale=scale,
        bias=bias,
        eps=eps,
        norm_eps=norm_eps,
        iterations=iterations,
        implementation=implementation,
    )
    return x, post, mix


def hyper_connection_write(
    frontend: Frontend[Array],
    /,
    streams: Array,
    y: Array,
    post: Array,
    mix: Array,
    *,
    implementation: str | None = None,
) -> Array:
    """The streams after a layer: stream k is post[k] y + the sum over j of mix[j, k] streams[j].

    Args:
        streams: [..., 4, D] in bfloat16, float16 or float32.
        y: [..., D] in the same dtype, the layer's output.
        post, mix: [..., 4] and [..., 4, 4] in float32, from `hyper_connection_read`.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Example:
        >>> streams, y = torch.ones(4, 1), torch.tensor([10.0])
        >>> mg.hyper_connection_write(streams, y, torch.arange(4.0), torch.eye(4)).flatten()
        tensor([ 1., 11., 21., 31.])

    See docs/streams.md#hyper-connections.
    """
    return frontend.call(
        HYPER_CONNECTION_WRITE,
        streams=streams,
        y=y,
        post=post,
        mix=mix,
        implementation=implementation,
    )[0]


def attention_residual(
    frontend: Frontend[Array],
    /,
    sources: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    implementation: str | None = None,
) -> Array:
    """Kimi-K3's attention over earlier layers' outputs. With rms(s) = s * rsqrt(mean(s^2) + eps):

        x = sum(softmax(rms(sources) @ weight) * sources)

    Args:
        sources: [..., S, D] in bfloat16, float16 or float32. On a GPU, S is at most 256 and D at
            most 8192.
        weight: [D] in any of those.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        x, [..., D] in the sources' dtype.

    Example:
        >>> mg.attention_residual(torch.tensor([[2.0, 0.0], [0.0, 4.0]]), torch.ones(2))
        tensor([1.0000, 2.0000])

    See docs/streams.md#attention-residuals.
    """
    return frontend.call(
        ATTENTION_RESIDUAL, sources=sources, weight=weight, eps=eps, implementation=implementation
    )[0]
