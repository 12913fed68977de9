"""Packed rows in decoding, and checkpoints at any offset: their bits, and their faults."""

from functools import partial
from itertools import pairwise

import pytest
import torch

import merganser.torch as mg
from cases import convolution, convolution_prefill, decode, decode_step, prefill
from cases.delta_training import with_head_gates
from cases.record import assert_close, assert_same_bits, moved
from test_slots import assert_named, assert_nan_only_in, each_tier, run, without_rows

RECORD = decode.RECORDS[0]
SMALL = {"keys": 8, "values": 8}
# XLA runs none of our kernels, and is kept out of compute-sanitizer's processes.
each_tier_sanitized = pytest.mark.parametrize(
    "tier", [pytest.param("library", marks=pytest.mark.sanitize), "xla"]
)


def conv_inputs(boundaries, table, num_accepted):
    given = {"boundaries": boundaries, "indices": [row[0] for row in table]}
    return convolution.decode_inputs((1, 9, 24), slots=12, drafts=2, accepted=num_accepted, **given)


def rule_inputs(make, boundaries, table, num_accepted):
    given = {"cu_seqlens": boundaries, "state_indices": table, "num_accepted": num_accepted}
    return make(9, batch=1, slots=12, **given, **SMALL)


each_decode = pytest.mark.parametrize(
    ("name", "make", "reference"),
    [
        pytest.param("causal_conv1d_decode", conv_inputs, convolution.decode_reference, id="conv"),
        pytest.param(
            "kda_decode", partial(rule_inputs, decode.KDA_INPUTS), decode.reference, id="decode"
        ),
        pytest.param(
            "gated_delta_rule_decode_step",
            partial(rule_inputs, partial(decode_step.GATED_DELTA_INPUTS, key_heads=1, drafts=2)),
            decode_step.reference,
            id="step",
        ),
    ],
)
TABLE = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def places(name, tokens, first_slots, all_slots):
    pools = {"causal_conv1d_decode": [first_slots], "kda_decode": [all_slots]}
    return [(0, tokens), *pools.get(name, [first_slots, all_slots])]


@each_decode
def test_a_packed_row_has_the_bits_that_it_has_alone(name, make, reference, device):
    boundaries = [0, 2, 5, 6]
    arguments = make(boundaries, TABLE, [3, 1, 2])
    out, *pools = run(name, arguments, "library", device)
    del arguments["cu_seqlens"]
    tokens = {"x", *decode.TOKEN_INPUTS, *decode_step.TOKEN_INPUTS} & arguments.keys()
    for row, (begin, end) in enumerate(pairwise(boundaries)):
        own = {n: arguments[n][:, begin:end] for n in tokens}
        own |= {n: arguments[n][row, None] for n in ("state_indices", "num_accepted")}
        alone, *after = run(name, arguments | own, "library", device)
        assert_same_bits([out[:, begin:end]], [alone])
        assert_same_bits(*([x[TABLE[row]] for x in each] for each in (pools, after)))


@each_tier_sanitized
@each_decode
def test_a_row_with_more_tokens_than_slots(name, make, reference, tier, device, monkeypatch):
    arguments = make([0, 1, 5, 9], [*TABLE[:2], [-1] * 3], [1, 1, 1])
    expected = reference(**arguments | {"cu_seqlens": torch.tensor([0, 1, 1, 1])})
    spoiled = places(name, slice(1, 5), [3], [3, 4, 5])
    assert_nan_only_in(run(name, arguments, tier, device), expected, spoiled)
    message = "cu_seqlens: expected row 1 to have at most the 3 tokens"
    assert_named(name, arguments, message, device, monkeypatch)


@each_tier
@each_decode
def test_packed_rows_that_share_a_slot(name, make, reference, tier, device, monkeypatch):
    arguments = make([0, 1, 3, 6], [[0, 6, 7], [0, 4, 8], TABLE[2]], [1, 1, 1])
    expected = reference(**without_rows(arguments, [0, 1]))
    spoiled = places(name, slice(3), [0], [0, 4])
    assert_nan_only_in(run(name, arguments, tier, device), expected, spoiled)
    assert_named(name, arguments, "state_indices: expected distinct", device, monkeypatch)


@each_tier_sanitized
@pytest.mark.parametrize("boundaries", [[-5, 2, 3, 4], [0, 2, 4, 10], [0, 3, 1, 4]])
@each_decode
def test_bad_boundaries_in_decoding(name, make, reference, boundaries, tier, device, monkeypatch):
    arguments = make([0, 2, 3, 4], TABLE, [1, 1, 1]) | {"cu_seqlens": torch.tensor(boundaries)}
    out, *pools = run(name, arguments, tier, device)
    assert out.isnan().all()
    for pool in pools:
        assert pool[[0, 6]].isnan().all()
        assert not pool[9:].isnan().any()
    assert_named(name, arguments, "cu_seqlens: expected entry", device, monkeypatch)


def conv_prefill_inputs(**given):
    return convolution_prefill.inputs((1, 104, 24), boundaries=[0, 64, 104], **given)


def rule_prefill_inputs(**given):
    return with_head_gates(partial(prefill.inputs, 104, boundaries=[0, 64, 104], **given))()


each_prefill = pytest.mark.parametrize(
    ("name", "make", "reference"),
    [
        pytest.param(
            "causal_conv1d_prefill", conv_prefill_inputs, convolution_prefill.reference, id="conv"
        ),
        pytest.param("gated_delta_rule_prefill", rule_prefill_inputs, prefill.reference, id="rule"),
    ],
)


@each_tier_sanitized
@pytest.mark.parametrize(
    ("reads", "checkpoints", "faulty", "slots"),
    [
        pytest.param([5, 5], [2, 3], [], [], id="forked"),
        pytest.param([5, 6], [2, 2], [0, 1], [0, 1, 2], id="shared"),
        pytest.param([5, 6], [2, 1], [1], [1], id="under_the_last_state"),
        pytest.param([5, 2], [2, 3], [1], [1, 3], id="read_by_another"),
        pytest.param([5, 0], [2, -1], [1], [1], id="from_a_last_state"),
    ],
)
@each_prefill
def test_conflicts_in_prefill(
    name, make, reference, reads, checkpoints, faulty, slots, tier, device, monkeypatch
):
    given = {"state_indices": reads, "write_indices": [0, 1], "checkpoint_indices": checkpoints}
    arguments = make(**given, checkpoint_offsets=[33, 7])
    tokens = [t for row in faulty for t in (range(64), range(64, 104))[row]]
    expected = reference(**without_rows(arguments, faulty))
    assert_nan_only_in(run(name, arguments, tier, device), expected, [(0, tokens), slots])
    assert_named(name, arguments, r"\w+_indices" if faulty else None, device, monkeypatch)


@each_tier_sanitized
@pytest.mark.parametrize("boundaries", [[-5, 64, 104], [0, 64, 105], [0, 64, 9]])
@each_prefill
def test_bad_boundaries_in_prefill(name, make, reference, boundaries, tier, device):
    arguments = make(checkpoint_indices=[4, -1], checkpoint_offsets=[33, 7])
    out, pool = run(name, arguments | {"cu_seqlens": torch.tensor(boundaries)}, tier, device)
    assert out.isnan().all()
    assert pool.isnan().flatten(1).all(1).nonzero().flatten().tolist() == [0, 1, 4]


def test_the_convolution_has_the_same_bits_on_a_pool(device):
    arguments = moved(
        convolution_prefill.inputs((1, 41, 264), **convolution_prefill.PACKED), device
    )
    pool, slots = arguments["state"], arguments["state_indices"]
    shared = {n: arguments[n] for n in ("x", "weight", "bias", "activation", "cu_seqlens")}
    expected = mg.causal_conv1d(**shared, initial_state=pool[slots])
    assert_same_bits([mg.causal_conv1d_prefill(**arguments), pool[slots]], expected)


def test_a_request_resumes_from_a_checkpoint(device):
    given = {"state_indices": [-1], "write_indices": [0], "checkpoint_indices": [1]}
    arguments = moved(prefill.inputs(150, **given, checkpoint_offsets=[77]), device)
    out = mg.kda_prefill(**arguments)
    arguments["state_indices"] = arguments.pop("checkpoint_indices")
    del arguments["checkpoint_offsets"], arguments["write_indices"]
    resumed = mg.kda_prefill(**arguments | {n: arguments[n][:, 77:] for n in prefill.TOKENS})
    assert_close([resumed, arguments["state"][1]], [out[:, 77:], arguments["state"][0]], 1e-6)
