from functools import partial
from itertools import pairwise

import torch

from cases.decode import row_by_row
from cases.record import Mistake, Record, Sample, changed, misaligned, transposed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops.convolution import CAUSAL_CONV1D, CAUSAL_CONV1D_DECODE

DIFFERENTIABLE = ("x", "weight", "bias", "initial_state")


def reference(x, weight, bias=None, *, activation=None, initial_state=None, cu_seqlens=None):
    x, weight = x.double(), weight.double()
    batch, tokens, channels = x.shape
    history = weight.shape[1] - 1
    bias = x.new_zeros(channels) if bias is None else bias.double()
    count = batch if cu_seqlens is None else len(cu_seqlens) - 1
    states = x.new_zeros(count, history, channels) if initial_state is None else initial_state

    def convolve(tokens, state):
        whole, length = torch.cat([state.double(), tokens], 1), tokens.shape[1]
        out = bias + sum(weight[:, w] * whole[:, w : w + length] for w in range(history + 1))
        return out * out.sigmoid() if activation else out, whole[:, length:]

    if cu_seqlens is None:
        return convolve(x, states)
    edges = cu_seqlens.tolist()
    # The empty first part keeps every input in the graph when there are no sequences.
    parts = [(convolve(x[:, :0], x.new_zeros(1, history, channels))[0], states[:0].double())]
    parts += [convolve(x[:, a:b], states[n : n + 1]) for n, (a, b) in enumerate(pairwise(edges))]
    outs, finals = zip(*parts, strict=True)
    padding = (0, 0, edges[0], tokens - edges[-1])
    return torch.nn.functional.pad(torch.cat(outs, 1), padding), torch.cat(finals)


def backward_reference(grad_out, grad_final_state=None, **arguments):
    leaves = {n: arguments[n].double().requires_grad_() for n in DIFFERENTIABLE if n in arguments}
    out, state = reference(**arguments | leaves)
    upstream = torch.zeros_like(state) if grad_final_state is None else grad_final_state.double()
    return torch.autograd.grad((out, state), list(leaves.values()), (grad_out.double(), upstream))


@row_by_row("x")
def decode_reference(
    x, weight, bias, state, *, state_indices=None, num_accepted=None, null_slot=None, **options
):
    out, pool = torch.zeros_like(x, dtype=torch.float64), state.to(torch.float64, copy=True)
    for row, slot in enumerate(range(len(x)) if state_indices is None else state_indices.tolist()):
        if 0 <= slot < len(pool) and slot != null_slot:
            first = 0 if num_accepted is None else int(num_accepted[row]) - 1
            history = pool[slot, first : first + weight.shape[1] - 1]
            [out[row]], [kept] = reference(
                x[row : row + 1], weight, bias, initial_state=history[None], **options
            )
            if num_accepted is not None:
                kept = torch.cat([history[1:], x[row].double()])
            pool[slot, : len(kept)] = kept
    return out, pool


def with_nan_padding(x, boundaries):
    x[:, : boundaries[0]] = x[:, boundaries[-1] :] = torch.nan
    return x


def inputs(
    shape=(2, 37, 24),
    dtype=BF16,
    *,
    taps=4,
    weight=None,
    bias=True,
    state=True,
    activation="silu",
    boundaries=None,
    index_dtype=torch.int32,
):
    """`weight` is the dtype of all but x."""
    batch, _, channels = shape
    other = weight or dtype
    arguments = {"x": normal(shape, dtype, 0), "weight": normal((channels, taps), other, 1)}
    if bias:
        arguments["bias"] = normal((channels,), other, 2)
    if state:
        count = batch if boundaries is None else len(boundaries) - 1
        arguments["initial_state"] = normal((count, taps - 1, channels), other, 3)
    if boundaries is not None:
        arguments["x"] = with_nan_padding(arguments["x"], boundaries)
        arguments["cu_seqlens"] = torch.tensor(boundaries, dtype=index_dtype)
    return arguments | {"activation": activation}


def backward_inputs(*shape, **options):
    """The final state has a gradient if there is an initial one."""
    arguments = inputs(*shape, **options)
    x, state = arguments["x"], arguments.get("initial_state")
    grad_out = normal(x.shape, x.dtype, 4).where(~x.isnan(), torch.nan)
    if state is not None:
        arguments["grad_final_state"] = normal(state.shape, state.dtype, 5)
    return arguments | {"grad_out": grad_out}


def decode_inputs(
    shape=(3, 1, 24),
    dtype=BF16,
    *,
    slots=5,
    indices=(4, 0, 2),
    index_dtype=torch.int32,
    null_slot=None,
    drafts=0,
    accepted=None,
    **options,
):
    arguments = inputs(shape, dtype, state=False, **options)
    weight = arguments["weight"]
    pool = normal((slots, weight.shape[1] - 1 + drafts, shape[2]), weight.dtype, 3)
    arguments |= {"bias": arguments.get("bias"), "state": pool}
    if indices is not None:
        arguments["state_indices"] = torch.tensor(indices, dtype=index_dtype)
    if accepted is not None:
        arguments["num_accepted"] = torch.tensor(accepted, dtype=index_dtype)
    return arguments | {"null_slot": null_slot}


def inside_wider(x):
    """With gaps between its tokens and between its batches."""
    wider = x.new_full((x.shape[0], x.shape[1] + 1, x.shape[2] + 24), torch.nan)
    return wider[:, 1:, 8 : 8 + x.shape[2]].copy_(x)


def sample(make, name, shape, dtype=BF16, *, small=True, changes=None, **options):
    made = changed(partial(make, shape, dtype, **options), **changes or {})
    tolerance = max(TOLERANCES[dtype], TOLERANCES[options.get("weight", dtype)])
    return Sample(name, made, tolerance, small)


def shared_samples(add, batch, tokens, state):
    """Of dtypes, widths and strides. `state` names the argument that holds the states."""
    shape = (batch, tokens, 24)
    return [
        add("plain", shape),
        add("float16", shape, FP16),
        add("float32", shape, FP32),
        add("float32_weights", shape, weight=FP32),
        add("bfloat16_weights", shape, FP32, weight=BF16),
        add("linear", shape, activation=None, bias=False),
        add("two_taps", shape, taps=2, activation="swish"),
        add("three_taps", shape, FP32, taps=3),
        # Around a thread's, a warp's and a block's channels, in whole pieces and one by one.
        *(
            add(f"D{d}", (batch, tokens, d), small=d < 10)
            for d in (1, 7, 8, 9, 31, 33, 127, 129, 248, 256, 264, 1016, 1024, 1032)
        ),
        add("odd_float16", (batch, tokens, 13), FP16, taps=3),
        add("odd_float32", (batch, tokens, 13), FP32),
        add("no_tokens", (batch, 0, 24)),
        add("no_channels", (batch, tokens, 0)),
        add("slices", shape, changes={"x": inside_wider, state: inside_wider}),
        add("misaligned", shape, changes=dict.fromkeys(("x", "weight", "bias"), misaligned)),
        add("misaligned_state", shape, changes={state: misaligned}),
        add("time_major", shape, changes={"x": transposed(0, 1)}),
        add("channels_first", shape, changes={"x": transposed(1, 2)}),
        add("transposed", shape, changes={"weight": transposed(0, 1), state: transposed(1, 2)}),
    ]


def sequence_samples(make):
    add = partial(sample, make)
    short = [2, 2, 3, 5, 8, 12, 12, 12, 31, 32, 33, 35, 35]
    ragged = torch.randint(9000, (700,), generator=torch.Generator().manual_seed(0)).sort()[0]
    return [
        *shared_samples(add, 2, 37, "initial_state"),
        add("no_state", (2, 37, 24), state=False),
        add("no_batch", (0, 5, 24)),
        # Around the window, the queue's depth and the shortest run.
        *(add(f"T{t}", (3, t, 16), small=t < 5) for t in (1, 2, 3, 4, 7, 8, 9, 15, 16, 17)),
        *(
            add(f"packed_W{w}", (1, 41, 24), taps=w, boundaries=short, index_dtype=torch.int64)
            for w in (2, 3, 4)
        ),
        add("packed_odd", (1, 41, 13), FP32, boundaries=short),
        add("packed_no_state", (1, 16, 24), boundaries=[0, 0, 16], state=False),
        add("packed_all_empty", (1, 0, 24), boundaries=[0, 0, 0]),
        add("packed_no_sequences", (1, 20, 24), boundaries=[7]),
        # Runs that start at each distance from a boundary.
        *(
            add(f"boundary_at_{b}", (1, 48, 8), FP32, boundaries=[b, b + 16], small=False)
            for b in range(12, 21)
        ),
        add("packed_ragged", (1, 9000, 264), boundaries=ragged.tolist(), small=False),
        add("many_batches", (70000, 2, 8), small=False),
        add("long_runs", (3, 1500, 4096), small=False),
    ]


def decode_samples():
    add = partial(sample, decode_inputs)
    speculative = {"drafts": 3, "accepted": (4, 1, 2)}
    packed = {"boundaries": [1, 5, 5, 6, 8], "indices": (4, 4, 0, 2)}
    ragged = packed | {"drafts": 3, "accepted": (2, 0, 4, 1)}
    shuffled = torch.randperm(70000, generator=torch.Generator().manual_seed(0)).tolist()
    return [
        *shared_samples(add, 3, 2, "state"),
        *(add(f"T{t}", (3, t, 24)) for t in (1, 3, 4, 9)),
        add("no_indices", (3, 1, 24), indices=None),
        add("no_batch", (0, 1, 24), indices=()),
        add("no_slots", (2, 1, 24), slots=0, indices=(-1, 0)),
        add("padded", (5, 2, 24), indices=(0, -1, 5, -7, 3), index_dtype=torch.int64),
        add("null_slot", (4, 1, 24), indices=(0, 3, 0, 1), null_slot=0),
        *(
            add(f"speculative_W{w}_T{t}", (3, t, 24), taps=w, **speculative)
            for w, t in ((2, 4), (3, 2), (4, 1), (4, 4))
        ),
        add("speculative_odd", (3, 3, 13), FP32, indices=None, **speculative),
        add("speculative_float32_pool", (3, 3, 24), weight=FP32, **speculative),
        add("speculative_padded", (3, 2, 24), indices=(-1, 3, -1), drafts=1, accepted=(0, 2, 9)),
        *(add(f"ragged_W{w}", (1, 10, 1032), taps=w, **ragged) for w in (2, 3, 4)),
        add("ragged_odd", (1, 10, 13), FP32, index_dtype=torch.int64, **ragged),
        add("ragged_padded", (1, 10, 24), FP16, null_slot=4, **ragged),
        add("ragged_transposed", (1, 10, 24), changes={"state": transposed(1, 2)}, **ragged),
        add("ragged_plain", (1, 10, 24), **packed),
        add("ragged_no_indices", (1, 10, 24), **packed | {"indices": None}),
        add("ragged_no_rows", (1, 3, 24), boundaries=[1], indices=()),
        add("plain_on_a_wide_pool", (3, 2, 24), drafts=3),
        add("many_rows", (70000, 1, 8), slots=70000, indices=shuffled, small=False),
    ]


def shared_mistakes(make):
    return [
        Mistake("x_dtype", changed(make, x=torch.Tensor.int), "x: expected dtype bfloat16"),
        Mistake("x_rank", changed(make, x=torch.flatten), r"x: expected shape \[B, T, D\]"),
        Mistake("one_tap", partial(make, taps=1), "weight: expected a width W from 2 to 4, got 1"),
        Mistake("five_taps", partial(make, taps=5), "weight: expected a width W from 2 to 4"),
        Mistake(
            "weight_rank",
            changed(make, weight=lambda w: w[:, None]),
            r"weight: expected shape \[D, W\], got \[24, 1, 4\]",
        ),
        Mistake("weight_rows", changed(make, weight=lambda w: w[1:]), "weight: expected shape"),
        Mistake("bias_size", changed(make, bias=lambda b: b[1:]), "bias: expected shape"),
        Mistake(
            "activation",
            partial(make, activation="relu"),
            "activation: expected one of silu, swish, got 'relu'",
        ),
    ]


MISTAKES = [
    *shared_mistakes(inputs),
    Mistake(
        "state_layout",
        changed(inputs, initial_state=lambda s: s.mT),
        r"initial_state: expected shape \[N, W - 1, D\] = \[2, 3, 24\], got \[2, 24, 3\]",
    ),
    Mistake(
        "packed_batch", partial(inputs, boundaries=[0, 9, 37]), "cu_seqlens: expected a batch of 1"
    ),
    Mistake(
        "boundary_dtype",
        partial(inputs, (1, 9, 8), boundaries=[0, 9], index_dtype=FP32),
        "cu_seqlens: expected dtype int32",
    ),
    Mistake(
        "no_boundaries",
        changed(partial(inputs, (1, 9, 8)), cu_seqlens=torch.zeros(0, dtype=torch.int32)),
        "cu_seqlens: expected from 1 to",
    ),
]
DECODE_MISTAKES = [
    *shared_mistakes(decode_inputs),
    Mistake(
        "state_layout",
        changed(decode_inputs, state=lambda s: s.mT),
        r"state: expected shape \[slots, W - 1, D\]",
    ),
    Mistake(
        "few_slots",
        partial(decode_inputs, slots=2, indices=None),
        "state: expected a slot for each of 3 rows, got 2",
    ),
    Mistake(
        "no_room_for_drafts",
        partial(decode_inputs, (3, 4, 24), drafts=2, accepted=(1, 1, 1)),
        r"state: expected shape \[slots, W - 1 \+ drafts, D\] = \[5, 6, 24\], got \[5, 5, 24\]",
    ),
    Mistake(
        "accepted_count", partial(decode_inputs, accepted=(1,)), "num_accepted: expected shape"
    ),
    Mistake("index_count", partial(decode_inputs, indices=(0, 1)), "state_indices: expected shape"),
    Mistake(
        "index_dtype", partial(decode_inputs, index_dtype=FP32), "state_indices: expected dtype"
    ),
    Mistake(
        "lone_null_slot",
        partial(decode_inputs, indices=None, null_slot=0),
        "null_slot: expected none with no state_indices, got 0",
    ),
]

FORWARD = Record("delta", CAUSAL_CONV1D, reference, sequence_samples(inputs), MISTAKES)
BACKWARD = Record(
    "delta",
    CAUSAL_CONV1D.gradient.operators[0],
    backward_reference,
    [
        *sequence_samples(backward_inputs),
        *(
            sample(backward_inputs, f"gradient_{name}", (2, 37, 24), changes={"grad_out": change})
            for name, change in (
                ("slice", inside_wider),
                ("broadcast", lambda x: x[:1, :1, :1].expand(x.shape)),
            )
        ),
    ],
    [],
)
DECODE = Record("delta", CAUSAL_CONV1D_DECODE, decode_reference, decode_samples(), DECODE_MISTAKES)
RECORDS = [FORWARD, BACKWARD, DECODE]
