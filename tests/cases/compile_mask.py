"""The exact arrays. tests/test_masks.py checks what they mean."""

from functools import partial

import torch

from cases.attention import blocky
from cases.record import Record, Sample
from merganser.ops.attention import COMPILE_MASK

BLOCK = 128
FULL = -1


def in_blocks(booleans):
    """[planes, row blocks, column blocks, 128, 128], with the last row and column repeated."""
    for axis in (2, 3):
        size = booleans.shape[axis]
        indices = torch.arange(-(-size // BLOCK) * BLOCK).clamp(max=size - 1)
        booleans = booleans.index_select(axis, indices)
    return booleans.flatten(0, 1).unfold(1, BLOCK, BLOCK).unfold(2, BLOCK, BLOCK)


def one_side(numbers, blocks, first_entry):
    """Given for each list the numbers of the blocks that it meets."""
    lists, entries = [], []
    for row in numbers.flatten(0, 1).tolist():
        mine = [[i, FULL if blocks[n].all() else n] for i, n in enumerate(row) if blocks[n].any()]
        lists.append([first_entry + len(entries), len(mine)])
        entries += mine + [[0, FULL]] * (len(row) - len(mine))
    longest_first = sorted(range(len(lists)), key=lambda row: -lists[row][1])
    lists = [[*each, row] for each, row in zip(lists, longest_first, strict=True)]
    return torch.tensor(lists).unflatten(0, numbers.shape[:2]), torch.tensor(entries)


def reference(mask, queries, keys):
    blocks = in_blocks(mask)
    numbers = torch.arange(blocks.shape[:3].numel()).view(blocks.shape[:3])
    numbers = numbers.expand(-1, -(-queries // BLOCK), -(-keys // BLOCK))
    blocks = blocks.flatten(0, 2)
    lists, entries = zip(
        one_side(numbers, blocks, 0), one_side(numbers.mT, blocks, numbers.numel()), strict=True
    )
    bits = torch.stack([blocks, blocks.mT], 1).unflatten(-1, (-1, 32))
    bitmaps = (bits * 2 ** torch.arange(32)).sum(-1).int()
    return torch.cat(lists, 1).unflatten(0, mask.shape[:2]), torch.cat(entries), bitmaps


def inputs(shape, queries, keys):
    return {"mask": blocky(*shape), "queries": queries, "keys": keys}


RECORD = Record(
    family="attention",
    operator=COMPILE_MASK,
    reference=reference,
    samples=[
        Sample("planes", partial(inputs, (2, 3, 520, 650), 520, 650), tolerance=0),
        Sample("same_for_each_query", partial(inputs, (1, 4, 1, 900), 130, 900), tolerance=0),
        Sample("same_for_each_key", partial(inputs, (2, 1, 900, 1), 900, 256), tolerance=0),
    ],
    mistakes=[],
    integral=True,
)
RECORDS = [RECORD]
