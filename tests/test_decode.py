"""What is particular to the decode operators. The general suites run their samples."""

import math

import jax
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import decode, decode_step, kda
from cases.decode import BF16, EXACT, KDA_INPUTS, ROUNDED, TOKEN_INPUTS
from cases.record import assert_close, assert_same_bits, moved

RECORD = decode.RECORDS[0]
each_pool = pytest.mark.parametrize("pool", [pytest.param(x, id=name) for name, x in decode.POOLS])


def part(arguments, index):
    return arguments | {name: arguments[name][index] for name in TOKEN_INPUTS}


def test_16_bit_inputs_lose_nothing_in_the_state(device):
    arguments = KDA_INPUTS(4, dtype=BF16)
    _, wanted = decode.reference(**arguments)
    arguments = moved(arguments, device)
    mg.kda_decode(**arguments)
    assert_close([arguments["state"]], [wanted], EXACT)


@each_pool
@pytest.mark.parametrize("tokens", [1, 2])
def test_other_slots_keep_their_bits_and_do_not_leak(pool, tokens, device):
    arguments = KDA_INPUTS(tokens, batch=3, slots=4, state_indices=[1, -1, 0], null_slot=0, **pool)
    arguments["state"][[0, 2]] = torch.nan
    arguments = moved(arguments, device)
    before = arguments["state"].clone()
    out = mg.kda_decode(**arguments)
    assert out[0].isfinite().all()
    assert not out[1:].any()
    assert_same_bits([arguments["state"][[0, 2, 3]]], [before[[0, 2, 3]]])


@each_pool
def test_a_rows_bits_do_not_depend_on_the_batch(pool, device):
    arguments = moved(KDA_INPUTS(1, 4, batch=40, dtype=BF16, **pool), device)
    alone = part(arguments, slice(17, 18)) | {"state": arguments["state"][17:18].clone()}
    together = mg.kda_decode(**arguments)[17:18], arguments["state"][17:18]
    assert_same_bits([mg.kda_decode(**alone), alone["state"]], together)


@pytest.mark.parametrize(("decay", "steps"), [(0.999, 1000), (0.99999, 4096)])
def test_slow_decay_compounds_exactly(decay, steps, device):
    arguments = moved(KDA_INPUTS(1, 1, batch=1, gate="log", beta_sigmoid=False), device)
    arguments["g"].fill_(math.log(decay))
    arguments["beta"].zero_()
    wanted = arguments["state"].double() * decay**steps
    for _ in range(steps):
        mg.kda_decode(**arguments)
    assert_close([arguments["state"]], [wanted], EXACT)


def test_4096_steps_track_the_prefill(device):
    arguments = kda.long_memory(4096, 1)
    wanted_out, wanted_state = kda.reference(**arguments)
    arguments = moved(arguments, device)
    prefill = mg.kda(**arguments)
    state = arguments.pop("initial_state")
    steps = [part(arguments, (slice(None), slice(t, t + 1))) for t in range(4096)]
    out = torch.cat([mg.kda_decode(**step, state=state) for step in steps], dim=1)
    assert_close([out], [wanted_out], ROUNDED)
    assert_close([state], [wanted_state], EXACT)
    assert_close(prefill, [out, state], 0.01)


@pytest.mark.gpu
def test_slot_4096_of_a_32_head_pool():
    arguments = moved(KDA_INPUTS(1, 32, batch=1, dtype=BF16), "cuda")
    pool = torch.empty(4097, 32, 128, 128, device="cuda")
    pool[4096] = arguments["state"][0]
    index = torch.tensor([4096], dtype=torch.int32, device="cuda")
    high = mg.kda_decode(**arguments | {"state": pool}, state_indices=index)
    assert_same_bits([high, pool[4096:]], [mg.kda_decode(**arguments), arguments["state"]])


@pytest.mark.gpu
def test_a_graph_replays_with_new_indices():
    arguments = KDA_INPUTS(3, **decode.SPECULATIVE, num_accepted=[1, 1, 1])
    captured = moved(arguments, "cuda")
    mg.kda_decode(**captured)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = mg.kda_decode(**captured)
    arguments["state_indices"] = torch.tensor([[-1, -1, -1], [0, 1, 2], [6, 5, -1]])
    arguments["num_accepted"] = torch.tensor([1, 3, 2])
    for name in ("state_indices", "num_accepted", "state"):
        captured[name].copy_(arguments[name])
    graph.replay()
    assert_close([out, captured["state"]], decode.reference(**arguments), EXACT)


@pytest.mark.parametrize("name", ["state_indices", "write_indices"])
def test_the_check_names_an_index_past_the_pool(name, device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    arguments = moved(KDA_INPUTS(batch=3, **{name: [-9, 1, 3]}), device)
    mg.kda_decode(**arguments, null_slot=3)
    with pytest.raises(ValueError, match=f"{name}: expected entry 2 below the pool's 3 slots"):
        mg.kda_decode(**arguments)


def test_a_pool_of_shared_slots_is_refused(device):
    arguments = moved(KDA_INPUTS(), device)
    with pytest.raises(ValueError, match="state: expected distinct elements"):
        mg.kda_decode(**arguments | {"state": arguments["state"][:1].expand(2, -1, -1, -1)})


@pytest.mark.gpu
def test_a_gpu_names_the_head_size_that_it_cannot_take():
    with pytest.raises(NotImplementedError, match="at most 256, got K = 257"):
        mg.kda_decode(**moved(KDA_INPUTS(keys=257), "cuda"))


def test_a_compiled_call_updates_the_callers_pool(device):
    arguments = KDA_INPUTS(slots=4, state_indices=[3, 1])
    wanted = decode.reference(**arguments)
    arguments = moved(arguments | {"state": decode.with_gaps(64)(arguments["state"])}, device)
    torch.compiler.reset()
    out = torch.compile(lambda given: mg.kda_decode(**given), fullgraph=True)(arguments)
    assert_close([out, arguments["state"]], wanted, EXACT)


def test_jax_updates_a_donated_pool_in_place(device):
    given = KDA_INPUTS(slots=64, gate="log")
    arrays = [
        jax.device_put(given[name].numpy().copy(), jax.devices(device)[0])
        for name in (*TOKEN_INPUTS, "state")
    ]
    step = jax.jit(merganser.jax.kda_decode, donate_argnums=5).lower(*arrays).compile()
    memory = step.memory_analysis()
    assert memory.alias_size_in_bytes == arrays[-1].nbytes
    assert memory.temp_size_in_bytes < arrays[-1].nbytes / 4


def test_a_step_takes_two_pools_that_share_pages(device):
    arguments = decode_step.KDA_INPUTS(slots=3, state_indices=[2, 0])
    wanted = decode_step.reference(**arguments)
    arguments = moved(arguments, device)
    history, state = arguments["conv_state"], arguments["state"]
    pages = torch.cat([history.flatten(1), state.flatten(1)], dim=1)
    split = history[0].numel()
    pools = {
        "conv_state": pages[:, :split].view_as(history),
        "state": pages[:, split:].view_as(state),
    }
    assert_close([mg.kda_decode_step(**arguments | pools), *pools.values()], wanted, EXACT)

    overlapping = pages[:, 1 : split + 1].view_as(history)
    with pytest.raises(ValueError, match="conv_state: expected memory of its own"):
        mg.kda_decode_step(**arguments | pools | {"conv_state": overlapping})


@pytest.mark.parametrize("key_heads", [4, 2, 1])
def test_steps_of_one_token_equal_one_step_of_all(key_heads, device):
    whole, single = (
        moved(decode_step.KDA_INPUTS(5, 4, key_heads=key_heads), device) for _ in range(2)
    )
    outs = [
        mg.kda_decode_step(
            **single | {name: single[name][:, t : t + 1] for name in decode_step.TOKEN_INPUTS}
        )
        for t in range(5)
    ]
    wanted = mg.kda_decode_step(**whole), whole["state"]
    assert_close([torch.cat(outs, dim=1), single["state"]], wanted, EXACT)
    assert_same_bits([single["conv_state"]], [whole["conv_state"]])
