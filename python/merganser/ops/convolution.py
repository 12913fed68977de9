"""The short causal convolution in front of a delta rule."""

from math import prod

from merganser.ops.activations import ConvActivation, conv_activation
from merganser.ops.spec import (
    Arguments,
    Array,
    Frontend,
    Gradient,
    Operator,
    Split,
    TorchOrJax,
    served,
    shape_of,
)
from merganser.ops.splits import along, has_own_states


def _splits(call: Arguments) -> list[Split]:
    rows = ("x", "out", "initial_state", "final_state", "state")
    channels = along(2, *rows) | along(0, "weight", "bias")
    return [along(0, *rows, "num_accepted"), channels] if has_own_states(call, "x") else [channels]


_BACKWARD = Operator(
    "causal_conv1d_backward",
    splits=_splits,
    dense_rows=("x", "grad_out"),
    merges_leading_axes=False,
)


CAUSAL_CONV1D = Operator(
    "causal_conv1d",
    gradient=Gradient.of(_BACKWARD),
    splits=_splits,
    dense_rows=("x",),
    merges_leading_axes=False,
)
CAUSAL_CONV1D_PREFILL, CAUSAL_CONV1D_DECODE = (
    Operator(name, splits=_splits, dense_rows=("x",), merges_leading_axes=False)
    for name in ("causal_conv1d_prefill", "causal_conv1d_decode")
)


def causal_conv1d(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: ConvActivation | None = None,
    initial_state: Array | None = None,
    cu_seqlens: Array | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """A causal convolution of each channel by itself, computed in float32:

        out[t] = activation(bias + sum over w of weight[:, w] * x[t - (W - 1) + w])

    Each tensor may be bfloat16, float16 or float32. B below may be any number of leading axes.

    Args:
        x: [B, T, D].
        weight: [D, W], with W from 2 to 4.
        bias: [D].
        activation: "silu" (or "swish"), or None (or "identity", "none").
        initial_state: [N, W - 1, D], the tokens before a sequence, oldest first; zero by default.
        cu_seqlens: [N + 1] boundaries of sequences packed along T, with B = 1. Sequences may be
            empty. Rows outside the boundaries are ignored and give zeros. Without it, N is B.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.

    Returns:
        The output, like x, and the final states, [N, W - 1, D] in x's dtype.

    Example:
        >>> x, weight = torch.tensor([[[1.0], [2.0], [3.0]]]), torch.tensor([[10.0, 1.0]])
        >>> out, state = mg.causal_conv1d(x, weight)
        >>> out.flatten(), state
        (tensor([ 1., 12., 23.]), tensor([[[3.]]]))

    See docs/convolution.md.
    """
    shape = shape_of(x)
    lead = shape[:-2]
    folds = len(shape) >= 2 and len(lead) != 1
    if folds:
        x = frontend.reshape(x, (prod(lead), *shape[-2:]))
        states = shape_of(initial_state)
        if initial_state is not None and cu_seqlens is None and states[:-2] == lead:
            initial_state = frontend.reshape(initial_state, (prod(lead), *states[-2:]))

    out, state = frontend.call(
        CAUSAL_CONV1D,
        x=x,
        weight=weight,
        bias=bias,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        activation=conv_activation(activation),
        implementation=implementation,
    )
    if folds:
        out = frontend.reshape(out, shape)
        if cu_seqlens is None:
            state = frontend.reshape(state, lead + shape_of(state)[1:])
    return out, state


def causal_conv1d_prefill(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    *,
    activation: ConvActivation | None = None,
    cu_seqlens: Array | None = None,
    state_indices: Array | None = None,
    write_indices: Array | None = None,
    null_slot: int | None = None,
    checkpoint_indices: Array | None = None,
    checkpoint_offsets: Array | None = None,
    implementation: str | None = None,
) -> TorchOrJax[Array, tuple[Array, Array]]:
    """`causal_conv1d`, with its bits, reading and writing slots of a pool. It has no gradient.

    Args:
        x, weight, bias, activation, cu_seqlens, implementation: as for `causal_conv1d`, with one
            batch axis.
        state: the pool, [slots, W - 1 + drafts, D] with any strides. A state is the first W - 1
            columns of a slot.
        state_indices, write_indices, null_slot, checkpoint_indices, checkpoint_offsets: as in
            `kda_prefill`, whose rules for slots hold here too.

    Returns:
        The output, like x. PyTorch updates `state` in place, and JAX returns (out, state).

    Example:
        >>> x, weight = torch.tensor([[[1.0], [2.0]]]), torch.tensor([[10.0, 1.0]])
        >>> pool, slots = torch.tensor([[[0.0]], [[3.0]]]), torch.tensor([1])
        >>> mg.causal_conv1d_prefill(x, weight, None, pool, state_indices=slots).flatten()
        tensor([31., 12.])
        >>> pool.flatten()
        tensor([0., 2.])

    See docs/convolution.md#prefill-for-servers.
    """
    results = frontend.call(
        CAUSAL_CONV1D_PREFILL,
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        cu_seqlens=cu_seqlens,
        state_indices=state_indices,
        write_indices=write_indices,
        checkpoint_indices=checkpoint_indices,
        checkpoint_offsets=checkpoint_offsets,
        null_slot=null_slot,
        activation=conv_activation(activation),
        implementation=implementation,
    )
    return served(frontend, results)


def causal_conv1d_decode(
    frontend: Frontend[Array],
    /,
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    *,
    activation: ConvActivation | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    implementation: str | None = None,
    num_accepted: Array | None = None,
    cu_seqlens: Array | None = None,
) -> TorchOrJax[Array, tuple[Array, Array]]:
    """Continues each row's sequence by a few tokens, with the bits that `causal_conv1d` gives.

    It is for serving, and has no gradient.

    Args:
        x: [B, T, D], with a small T.
        weight, bias, activation: as for `causal_conv1d`.
        state: a pool of states, [slots, W - 1 + drafts, D] with any strides, which is updated in
            place. Without `num_accepted`, a state is the first W - 1 columns.
        state_indices: [B] distinct slots; by default row b has slot b. A row whose index is outside
            the pool is padding: it touches no state, and its output is zero. Rows that share a
            slot give NaN, and leave it there.
        null_slot: an index that also means padding.
        implementation: a variant's name (see `merganser info`); by default the fastest that fits.
        num_accepted: [B], for speculative decoding: how many of the last step's tokens count, from
            1 to drafts + 1, or the row gives NaN. With a of them, the history is columns a - 1 to
            a + W - 3. The call stores it less its first column, and then all T inputs.
        cu_seqlens: as in `kda_decode`. With `num_accepted`, a row may have drafts + 1 tokens.

    Returns:
        The output, like x. In JAX, (output, updated pool).

    Example:
        >>> pool, weight = torch.tensor([[[3.0]]]), torch.tensor([[10.0, 1.0]])
        >>> mg.causal_conv1d_decode(torch.tensor([[[4.0]]]), weight, None, pool)
        tensor([[[34.]]])
        >>> pool
        tensor([[[4.]]])

    See docs/convolution.md#decoding.
    """
    results = frontend.call(
        CAUSAL_CONV1D_DECODE,
        x=x,
        weight=weight,
        bias=bias,
        state=state,
        state_indices=state_indices,
        num_accepted=num_accepted,
        cu_seqlens=cu_seqlens,
        null_slot=null_slot,
        activation=conv_activation(activation),
        implementation=implementation,
    )
    return served(frontend, results)
