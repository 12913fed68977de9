"""The convolution on a pool of states."""

from functools import partial
from itertools import pairwise

import torch

from cases import convolution
from cases.convolution import inside_wider, sample, shared_mistakes, shared_samples
from cases.record import Mistake, Record, changed, transposed
from cases.rowwise import BF16, FP32, normal
from merganser.ops.convolution import CAUSAL_CONV1D_PREFILL


def reference(
    x,
    weight,
    bias,
    state,
    *,
    activation=None,
    cu_seqlens=None,
    state_indices=None,
    write_indices=None,
    checkpoint_indices=None,
    checkpoint_offsets=None,
    null_slot=None,
):
    spans = (
        [(row, 0, x.shape[1]) for row in range(len(x))]
        if cu_seqlens is None
        else [(0, *span) for span in pairwise(cu_seqlens.tolist())]
    )
    reads = range(len(spans)) if state_indices is None else state_indices.tolist()
    writes = reads if write_indices is None else write_indices.tolist()
    out, pool = torch.zeros_like(x, dtype=torch.float64), state.to(torch.float64, copy=True)
    width = weight.shape[1] - 1

    def exists(slot):
        return 0 <= slot < len(state) and slot != null_slot

    for n, (row, begin, end) in enumerate(spans):
        first = state[reads[n], :width] if exists(reads[n]) else torch.zeros(width, x.shape[2])
        out[row, begin:end] = convolution.reference(
            x[row, None, begin:end], weight, bias, activation=activation, initial_state=first[None]
        )[0]
        whole = torch.cat([first.double(), x[row, begin:end].double()])
        kept = [(writes[n], end - begin)]
        if checkpoint_offsets is not None:
            kept.append((int(checkpoint_indices[n]), int(checkpoint_offsets[n])))
        for slot, position in kept:
            if exists(slot) and 0 <= position <= end - begin:
                pool[slot, :width] = whole[position : position + width]
    return out, pool


def inputs(shape=(2, 37, 24), dtype=BF16, *, slots=12, drafts=0, null_slot=None, **options):
    """Indices and offsets are given as lists."""
    lists = {n: options.pop(n) for n in list(options) if n.endswith(("_indices", "_offsets"))}
    arguments = convolution.inputs(shape, dtype, state=False, **options)
    weight, index_dtype = arguments["weight"], options.get("index_dtype", torch.int32)
    pool = normal((slots, weight.shape[1] - 1 + drafts, shape[2]), weight.dtype, 3)
    arguments |= {"bias": arguments.get("bias"), "state": pool, "null_slot": null_slot}
    return arguments | {name: torch.tensor(x, dtype=index_dtype) for name, x in lists.items()}


# Sequences of 0, 1, 2, 3 and 31 tokens.
PACKED = {"boundaries": [2, 2, 3, 5, 8, 39], "state_indices": [5, 1, 3, 0, 7]}
CHECKPOINTS = PACKED | {
    "checkpoint_offsets": [0, 1, 1, 4, 17],
    "checkpoint_indices": [2, 1, 4, 6, 8],
}


def samples():
    add = partial(sample, inputs)
    packed = partial(add, shape=(1, 41, 24))
    shuffled = torch.randperm(700, generator=torch.Generator().manual_seed(0)).tolist()
    return [
        packed("checkpoints", **CHECKPOINTS),
        *shared_samples(partial(add, state_indices=[4, 2]), 2, 37, "state"),
        *(packed(f"checkpoints_W{w}", taps=w, **CHECKPOINTS) for w in (2, 3)),
        add("checkpoints_odd", (1, 41, 13), FP32, index_dtype=torch.int64, **CHECKPOINTS),
        packed("channels_first_pool", changes={"state": transposed(1, 2)}, **CHECKPOINTS),
        packed("wide_pool", drafts=3, changes={"state": inside_wider}, **CHECKPOINTS),
        packed(
            "new_and_shared_prefixes",
            **CHECKPOINTS | {"state_indices": [-1, 5, 5, -1, 8], "write_indices": [0, 1, 3, 7, -1]},
        ),
        packed("no_slots", **PACKED | {"state_indices": [0, 99, -7, 0, 0]}, null_slot=0),
        packed("empty_pool", **PACKED, slots=0),
        packed("no_sequences", boundaries=[7]),
        add("rows_are_slots", (3, 2, 24)),
        add("no_batch", (0, 5, 24)),
        add("many_sequences", (700, 5, 264), slots=700, state_indices=shuffled, small=False),
    ]


MISTAKES = [
    *shared_mistakes(inputs),
    Mistake(
        "state_layout",
        changed(inputs, state=lambda s: s.mT),
        r"state: expected shape \[slots, W - 1, D\]",
    ),
    Mistake(
        "few_slots", partial(inputs, slots=1), "state: expected a slot for each of 2 sequences"
    ),
    Mistake("write_count", partial(inputs, write_indices=[1]), "write_indices: expected shape"),
    Mistake(
        "offsets_alone",
        partial(inputs, checkpoint_offsets=[1, 1]),
        "checkpoint_indices: expected it exactly when checkpoint_offsets is given",
    ),
]

RECORDS = [Record("delta", CAUSAL_CONV1D_PREFILL, reference, samples(), MISTAKES)]
