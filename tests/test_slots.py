"""Indices that break the contract give NaN, the same on every tier, and the check names them."""

from functools import cache, partial

import jax
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import convolution, decode, decode_step, prefill
from cases.delta_training import with_head_gates
from cases.record import assert_close, moved
from in_jax import split, to_torch

RECORD = decode.RECORDS[0]
SMALL = {"keys": 8, "values": 8}
each_tier = pytest.mark.parametrize("tier", ["library", "xla"])


def conv_inputs(tokens, *, batch, slots, state_indices, num_accepted=None, **options):
    given = {"slots": slots, "indices": state_indices, "accepted": num_accepted}
    return convolution.decode_inputs((batch, tokens, 1032), **given, **options)


@cache
def lowered(name, options):
    function = partial(getattr(merganser.jax, name), implementation="xla", **dict(options))
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def run(name, arguments, tier, device):
    """The output, and then the pools."""
    if tier == "xla":
        arrays, options = split(arguments, device)
        return to_torch(lowered(name, tuple(options.items()))(**arrays))
    arguments = moved(
        {n: x.clone() if torch.is_tensor(x) else x for n, x in arguments.items()}, device
    )
    out = getattr(mg, name)(**arguments)
    return [
        x.cpu() for x in (out, *(arguments[n] for n in ("conv_state", "state") if n in arguments))
    ]


def assert_nan_only_in(results, expected, places):
    """`places` indexes, for each result, what must be all NaN. The rest must be right."""
    for got, wanted, place in zip(results, expected, places, strict=True):
        spoiled = torch.zeros(got.shape, dtype=torch.bool)
        spoiled[place] = True
        assert torch.equal(got.isnan(), spoiled)
        assert_close([got.masked_fill(spoiled, 0)], [wanted.masked_fill(spoiled, 0)], 0.01)


def without_rows(arguments, rows):
    """They become padding."""
    tables = {n: x.clone() for n, x in arguments.items() if n.endswith("_indices")}
    for table in tables.values():
        table[rows] = -1
    if "num_accepted" in arguments:
        tables["num_accepted"] = arguments["num_accepted"].clone()
        tables["num_accepted"][rows] = 1
    return arguments | tables


def assert_named(name, arguments, message, device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    if message is None:
        run(name, arguments, "library", device)
        return
    with pytest.raises(ValueError, match=rf"\[{name}\] {message}"):
        run(name, arguments, "library", device)


# The name, the inputs and the reference of each operator that writes where it reads.
IN_PLACE = [
    pytest.param(name, make, reference, id=label)
    for label, name, make, reference in (
        ("conv", "causal_conv1d_decode", conv_inputs, convolution.decode_reference),
        ("kda", "kda_decode", decode.KDA_INPUTS, decode.reference),
        (
            "gdn_bf16",
            "gated_delta_rule_decode",
            partial(decode.GATED_DELTA_INPUTS, state=decode.BF16, state_layout="vk"),
            decode.reference,
        ),
        ("kda_step", "kda_decode_step", decode_step.KDA_INPUTS, decode_step.reference),
        (
            "gdn_step",
            "gated_delta_rule_decode_step",
            partial(decode_step.GATED_DELTA_INPUTS, key_heads=1),
            decode_step.reference,
        ),
    )
]


@pytest.mark.parametrize(
    ("tokens", "tier"),
    [
        (1, "library"),
        pytest.param(2, "library", marks=pytest.mark.sanitize),
        (1, "xla"),
        (2, "xla"),
    ],
)
@pytest.mark.parametrize(("name", "make", "reference"), IN_PLACE)
def test_two_rows_with_one_slot(name, make, reference, tokens, tier, device, monkeypatch):
    indices = [3, 1, -1, 3, -1, 0, 0]
    arguments = make(tokens, batch=7, slots=5, state_indices=indices, null_slot=0)
    results = run(name, arguments, tier, device)
    expected = reference(**without_rows(arguments, [0, 3]))
    assert_nan_only_in(results, expected, [[0, 3], *[[3]] * (len(results) - 1)])
    message = "state_indices: expected distinct slots .* slot 3 for row 0 and again for row 3"
    assert_named(name, arguments, message, device, monkeypatch)


@pytest.mark.parametrize("rows", [200, 512, 513, 9000])
@pytest.mark.parametrize("name", ["causal_conv1d_decode", "kda_decode", "kda_decode_step"])
def test_a_conflict_in_a_large_batch(name, rows, device):
    indices = torch.randperm(rows, generator=torch.Generator().manual_seed(0)).tolist()
    if name == "causal_conv1d_decode":
        arguments = convolution.decode_inputs((rows, 1, 8), slots=rows, indices=indices)
    else:
        make = decode.KDA_INPUTS if name == "kda_decode" else decode_step.KDA_INPUTS
        arguments = make(1, 1, batch=rows, state_indices=indices, **SMALL)
    first = indices.index(rows - 1)
    second = rows - 1 if first != rows - 1 else 0
    expected = run(name, without_rows(arguments, [first, second]), "library", "cpu")
    arguments["state_indices"][second] = rows - 1
    results = run(name, arguments, "library", device)
    assert_nan_only_in(results, expected, [[first, second], *[[rows - 1]] * (len(results) - 1)])


READS = "state_indices: expected no {0} to read a slot that another writes, got slot 1, which {0} 1"
# What each row reads and writes, the faulty rows, and the check's message.
FORKS = [
    pytest.param([1, 1, 1], [0, 2, 3], [], None, id="from_a_slot_that_stays"),
    pytest.param([1, 1, 4], [1, 2, 4], [1], READS, id="from_a_slot_that_is_written"),
    pytest.param([0, 1, 4], [1, 0, 4], [0, 1], "state_indices: expected no", id="swapped"),
    pytest.param([0, 1, 1], [3, 3, 2], [0, 1], "write_indices: expected distinct", id="one_target"),
]


@each_tier
@pytest.mark.parametrize(("reads", "writes", "faulty", "message"), FORKS)
def test_forks(reads, writes, faulty, message, tier, device, monkeypatch):
    # A padding row writes nothing, whatever it names.
    indices = {"state_indices": [*reads, -1], "write_indices": [*writes, writes[2]]}
    arguments = decode.KDA_INPUTS(batch=4, slots=5, **indices)
    expected = decode.reference(**without_rows(arguments, faulty))
    results = run("kda_decode", arguments, tier, device)
    assert_nan_only_in(results, expected, [faulty, [writes[row] for row in faulty]])
    assert_named("kda_decode", arguments, message and message.format("row"), device, monkeypatch)


TABLED = [
    pytest.param("kda_decode", decode.KDA_INPUTS, decode.reference, id="decode"),
    pytest.param(
        "kda_decode_step",
        partial(decode_step.KDA_INPUTS, key_heads=1, drafts=2),
        decode_step.reference,
        id="step",
    ),
]


@each_tier
@pytest.mark.parametrize(("name", "make", "reference"), TABLED)
def test_a_table_conflicts_only_where_it_is_used(name, make, reference, tier, device):
    # Row 0 starts from a slot that row 1 writes. Row 2 names another, but in a column past T.
    table = [[0, 1, 3], [2, 3, 4], [5, 6, 2]]
    arguments = make(2, batch=3, slots=7, state_indices=table, num_accepted=[3, 3, 2])
    results = run(name, arguments, tier, device)
    places = [[0], *[[0]] * (len(results) - 2), [0, 1]]
    assert_nan_only_in(results, reference(**without_rows(arguments, [0])), places)


@each_tier
@pytest.mark.parametrize("count", [0, -5, 4, 2**31 - 1])
@pytest.mark.parametrize(("name", "make", "reference"), TABLED)
def test_a_count_out_of_range(name, make, reference, count, tier, device, monkeypatch):
    table = [[0, 1, -1], [2, 3, 4], [-1, -1, -1]]
    arguments = make(2, batch=3, slots=7, state_indices=table, num_accepted=[count, 3, count])
    results = run(name, arguments, tier, device)
    places = [[0], *[[0]] * (len(results) - 2), [0, 1]]
    assert_nan_only_in(results, reference(**without_rows(arguments, [0, 2])), places)
    message = rf"num_accepted: expected entry 0 in \[1, 3\], got {count}"
    assert_named(name, arguments, message, device, monkeypatch)


@each_tier
@pytest.mark.parametrize("rows", [1, 600])
def test_a_count_past_the_convolutions_pool(rows, tier, device, monkeypatch):
    given = {"slots": rows, "indices": list(range(rows)), "accepted": [3] * (rows - 1) + [4]}
    arguments = convolution.decode_inputs((rows, 2, 8), drafts=2, **given)
    results = run("causal_conv1d_decode", arguments, tier, device)
    expected = convolution.decode_reference(**without_rows(arguments, [-1]))
    assert_nan_only_in(results, expected, [-1, -1])
    assert_named("causal_conv1d_decode", arguments, "num_accepted: expected", device, monkeypatch)


def test_a_steps_count_is_bounded_by_both_pools(device):
    arguments = decode_step.KDA_INPUTS(**decode.SPECULATIVE, num_accepted=[1, 3, 2], drafts=1)
    results = run("kda_decode_step", arguments, "library", device)
    expected = decode_step.reference(**without_rows(arguments, [1]))
    assert_nan_only_in(results, expected, [1, 1, 1])


def test_the_check_names_a_convolutions_index_past_the_pool(device, monkeypatch):
    arguments = convolution.decode_inputs(indices=(0, -1, 5))
    message = "state_indices: expected entry 2 below the pool's 5 slots"
    assert_named("causal_conv1d_decode", arguments, message, device, monkeypatch)


@each_tier
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("reads", "writes", "faulty", "message"), FORKS)
def test_forked_prefills(reads, writes, faulty, message, packed, tier, device, monkeypatch):
    shape = (
        {"tokens": 120, "boundaries": [0, 40, 80, 120]} if packed else {"tokens": 40, "batch": 3}
    )
    arguments = prefill.inputs(**shape, state_indices=reads, write_indices=writes)
    expected = list(prefill.reference(**without_rows(arguments, faulty)))
    results = run("kda_prefill", arguments, tier, device)
    results[0], expected[0] = (x[0].reshape(3, -1) for x in (results, expected))
    assert_nan_only_in(results, expected, [faulty, [writes[row] for row in faulty]])
    message = message and message.format("sequence")
    assert_named("kda_prefill", arguments, message, device, monkeypatch)


@each_tier
@pytest.mark.parametrize(
    ("checkpoints", "faulty", "slots"),
    [
        pytest.param([[0, 5], [2, 0]], [], [], id="at_the_end_or_never_reached"),
        pytest.param([[0, 3], [0, -1]], [0, 1], [0, 1, 3, 5], id="shared"),
        pytest.param([[0, 0], [2, -1]], [0], [0, 5], id="repeated"),
        pytest.param([[0, 3], [1, -1]], [1], [1], id="under_the_last_state"),
    ],
)
def test_checkpoints(checkpoints, faulty, slots, tier, device, monkeypatch):
    given = {"state_indices": [5, 1], "checkpoint_indices": checkpoints, "checkpoint_interval": 32}
    arguments = with_head_gates(partial(prefill.inputs, 104, boundaries=[0, 64, 104], **given))()
    tokens = [t for row in faulty for t in (range(64), range(64, 104))[row]]
    results = run("gated_delta_rule_prefill", arguments, tier, device)
    expected = prefill.reference(**without_rows(arguments, faulty))
    assert_nan_only_in(results, expected, [(0, tokens), slots])
    message = "state_indices and checkpoint_indices: expected distinct" if faulty else None
    assert_named("gated_delta_rule_prefill", arguments, message, device, monkeypatch)


@pytest.mark.parametrize("empty_sequences", [0, 40])
def test_a_long_prefill_forked_from_a_slot_that_is_written(empty_sequences, device):
    """A GPU cuts it into pieces."""
    rest = [-1] * empty_sequences
    boundaries = [0, 8, *[1500] * (1 + empty_sequences)]
    arguments = prefill.LONG(
        boundaries=boundaries, state_indices=[1, 1, *rest], write_indices=[1, 2, *rest]
    )
    expected = run("kda_prefill", without_rows(arguments, [1]), "library", "cpu")
    results = run("kda_prefill", arguments, "library", device)
    assert_nan_only_in(results, expected, [(0, slice(8, None)), 2])
