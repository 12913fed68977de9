"""Speculative and plain steps on one pool give what plain decoding of the accepted tokens does."""

import random

import pytest
import torch

import merganser.torch as mg
from cases import convolution, decode_step
from cases.decode import EXACT
from cases.record import assert_close, assert_same_bits, moved

RECORD = decode_step.RECORDS[0]
ROWS, DRAFTS, STEPS = 3, 3, 12


def schedule(seed):
    """For each step its tokens, whether it is speculative, and how many of each row's count."""
    generator, accepted = random.Random(seed), [1] * ROWS
    for _ in range(STEPS):
        tokens = generator.randint(1, 1 + DRAFTS)
        # Only a row that has no drafts to pick from can do without num_accepted.
        speculative = max(accepted) > 1 or generator.random() < 0.4
        counts = [generator.randint(1, tokens) if speculative else tokens for _ in range(ROWS)]
        yield tokens, torch.tensor(accepted) if speculative else None, counts
        accepted = counts if speculative else [1] * ROWS


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_the_convolution_forgets_rejected_drafts(taps, device):
    shape = (ROWS, STEPS * (1 + DRAFTS), 264)
    arguments = moved(convolution.decode_inputs(shape, taps=taps, drafts=DRAFTS), device)
    stream = arguments.pop("x").split(1 + DRAFTS, 1)
    plain = arguments["state"][arguments["state_indices"], : taps - 1]
    filters = {name: arguments[name] for name in ("weight", "bias", "activation")}
    for x, (tokens, accepted, counts) in zip(stream, schedule(taps), strict=True):
        accepted = None if accepted is None else accepted.to(device)
        out = mg.causal_conv1d_decode(x[:, :tokens], **arguments, num_accepted=accepted)
        for row, count in enumerate(counts):
            wanted = mg.causal_conv1d_decode(
                x[row, None, :count], state=plain[row, None], **filters
            )
            assert_same_bits([out[row, None, :count]], [wanted])


@pytest.mark.parametrize(("width", "key_heads"), [(4, 2), (3, 1), (2, 1)])
@pytest.mark.parametrize("record", decode_step.RECORDS, ids=lambda record: record.name)
def test_a_step_forgets_rejected_drafts(record, width, key_heads, device):
    step, columns = getattr(mg, record.name), 1 + DRAFTS
    sizes = {"batch": ROWS, "slots": ROWS * columns, "key_heads": key_heads, "width": width}
    arguments = decode_step.inputs(record is RECORD, STEPS * columns, drafts=DRAFTS, **sizes)
    arguments = moved(arguments, device)
    streams = {name: arguments.pop(name).split(columns, 1) for name in decode_step.TOKEN_INPUTS}
    table = torch.arange(ROWS * columns, device=device).flip(0).view(ROWS, columns)
    plain = {
        "conv_state": arguments["conv_state"][table[:, 0], : width - 1],
        "state": arguments["state"][table[:, 0]],
    }
    for n, (tokens, accepted, counts) in enumerate(schedule(width)):
        given = {name: stream[n][:, :tokens] for name, stream in streams.items()}
        if accepted is None:
            out = step(**given, **arguments, state_indices=table[:, 0])
        else:
            out = step(**given, **arguments, state_indices=table, num_accepted=accepted.to(device))
        for row, count in enumerate(counts):
            own = {name: x[row, None, :count] for name, x in given.items()}
            pools = {name: pool[row, None] for name, pool in plain.items()}
            assert_close([out[row, None, :count]], [step(**own, **arguments | pools)], EXACT)


def test_the_schedules_mix_both_kinds_of_step():
    steps = [step for seed in (2, 3, 4) for step in schedule(seed)]
    assert any(accepted is None and tokens > 1 for tokens, accepted, _ in steps)
    assert any(accepted is not None and accepted.max() > tokens for tokens, accepted, _ in steps)
