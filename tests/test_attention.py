"""What the record of attention cannot say: exact results, bad contents, graphs and frameworks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import expected
from cases.attention import (
    BACKWARD,
    PACKED,
    RECORD,
    TOLERANCES,
    backward_reference,
    bias,
    blocky,
    coin,
    everything,
    exact,
    inputs,
    normal,
    packed,
    runs,
    sinks,
    with_upstream,
)
from cases.record import assert_close, assert_same_bits, gradients_of, moved
from harness import Call, device_of, variants
from merganser import masks
from merganser.ops import attention as spec
from merganser.torch._frontend import FRONTEND
from test_jax import split, to_torch

each_variant = pytest.mark.parametrize("variant", variants(RECORD))
each_backward_variant = pytest.mark.parametrize("variant", variants(BACKWARD))


def samples(record, *parts):
    chosen = [s for s in record.samples if any(part in s.name for part in parts)]
    return pytest.mark.parametrize("sample", chosen, ids=lambda sample: sample.name)


@each_variant
@samples(RECORD, "D128_everything", "D64_packed", "D192_128_more", "D256_blocks", "sinks", "sharp")
def test_lse_has_the_precision_of_float32(sample, variant):
    _, lse = Call(RECORD, variant, sample.make()).run()
    _, wanted = exact(**sample.make())
    torch.testing.assert_close(lse.cpu().double(), wanted, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("variant", [v for v in variants(BACKWARD) if v.marks])
@samples(BACKWARD, "_causal_1000", "_packed_", "_blocks", "_everything", "no_", "more_tiles")
def test_gradients_summed_in_any_order_match_float64(sample, variant):
    outputs = Call(BACKWARD, variant, sample.make() | {"deterministic": False}).run()
    assert_close(outputs, expected(BACKWARD, sample), sample.tolerance)


LONG_ROWS = {
    "causal": partial(inputs, 200, 900, causal=True, batch=1),
    "packed": partial(packed, [2, 140, 141, 400], [3, 1200, 1270, 2400], dtype=torch.float16),
    "segments": partial(
        inputs, 400, 1100, batch=1, segment_ids=lambda: (runs(1, 400, 300)(), runs(1, 1100, 400)())
    ),
    "everything": partial(inputs, 130, 4200, batch=1, **everything(130, 4200) | {"window": None}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (192, 128)], ids=str)
@pytest.mark.parametrize(
    "rows", ["causal", pytest.param("packed", marks=pytest.mark.sanitize), "segments", "everything"]
)
def test_hoppers_blocks_of_keys_add_up_grad_q_where_rows_are_long(rows, sizes):
    heads = (4, 2) if rows == "everything" else (2, 1)
    given = with_upstream(partial(LONG_ROWS[rows], heads=heads, sizes=sizes), of_lse=True)()
    fused, apart = (Call(BACKWARD, "sm90", given | {"deterministic": d}) for d in (False, True))
    # Only the fused pass needs room for grad_q in float32.
    assert len(fused.buffers[-1].tensor) > len(apart.buffers[-1].tensor) + given["q"].nbytes
    assert_close(fused.run(), backward_reference(**given), 2 * TOLERANCES[given["q"].dtype])


@each_backward_variant
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("magnitude", [1, 100])
@pytest.mark.parametrize(
    "sole", [{"queries": 1}, {"queries": 200, "window": (0, 0)}], ids=["one_key", "diagonal"]
)
def test_a_sole_key_passes_values_and_gradients_through(sole, magnitude, size, variant):
    given = inputs(heads=(2, 2), sizes=(size, size), dtype=torch.float16, **sole)
    given |= {name: given[name] * magnitude for name in "qk"}
    on_device = moved(given, device_of(variant))
    out, lse = (x.cpu() for x in mg.attention(**on_device, return_lse=True))
    assert torch.equal(out, given["v"])
    upstream = {"out": out, "lse": lse, "grad_out": normal(*out.shape, dtype=out.dtype)}
    grad_q, grad_k, grad_v = Call(BACKWARD, variant, given | upstream).run()
    assert not grad_q.any()
    assert not grad_k.any()
    assert torch.equal(grad_v.cpu(), upstream["grad_out"])


@each_variant
def test_masked_keys_may_hold_nan(variant):
    given = inputs(200, 300, mask=torch.arange(300) % 150 < 90)
    wanted = Call(RECORD, variant, given).run()
    given["k"][:, ~given["mask"]] = torch.nan
    assert_same_bits(Call(RECORD, variant, given).run(), wanted)


@each_variant
def test_nan_in_a_query_stays_in_its_row(variant):
    given = inputs(200, causal=True)
    given["q"][1, 130, 2, 5] = torch.nan
    out, lse = Call(RECORD, variant, given).run()
    assert out.isnan().any(-1).nonzero().tolist() == lse.isnan().nonzero().tolist() == [[1, 130, 2]]


def each_pass(gpu_only=False):
    return pytest.mark.parametrize(
        ("direction", "variant"),
        [
            pytest.param(direction, *v.values, marks=v.marks, id=f"{direction.name}-{v.values[0]}")
            for direction in (RECORD, BACKWARD)
            for v in variants(direction)
            if v.marks or not gpu_only
        ],
    )


def arguments_of(direction, make):
    return with_upstream(make, of_lse=False)() if direction is BACKWARD else make()


@each_pass(gpu_only=True)
def test_a_graph_replays_with_new_boundaries(direction, variant):
    first, second = (
        Call(
            direction, variant, arguments_of(direction, partial(packed, ends, spare=0, causal=True))
        )
        for ends in ([0, 192, 384], [0, 1, 384])
    )
    graph = first.capture()
    for name, x in first.arguments.items():
        if torch.is_tensor(x):
            x.copy_(second.arguments[name])
    assert_same_bits(first.run(graph.replay), second.run())


@pytest.mark.sanitize
@each_pass()
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k", "mask_lists", "mask_entries"])
@pytest.mark.parametrize("spread", [9, 600, 2**31])
def test_bad_contents_lead_nowhere_outside(direction, variant, name, spread):
    ends, mask = (PACKED, PACKED), partial(blocky, 438, 438)
    make = partial(packed, *ends, heads=(2, 1), mask=mask)
    if (direction, variant) == (RECORD, "sm90"):  # It takes packed sequences or a mask, not both.
        alone = partial(inputs, 438, mask=mask) if "mask" in name else partial(packed, *ends)
        make = partial(alone, heads=(2, 1))
    call = Call(direction, variant, arguments_of(direction, make) | {"deterministic": False})
    good, tensor = call.run()[0], call.arguments[name]
    before = tensor.clone()
    generator = torch.Generator().manual_seed(0)
    tensor.copy_(torch.randint(-spread // 4, spread, tensor.shape, generator=generator))
    call.run()  # which checks the guard bands
    tensor.copy_(before)
    assert_close(call.run()[:1], [good], 1e-3)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cu_seqlens_k", r"cu_seqlens_k: expected entry 0 in \[0, 438\]"),
        ("mask_lists", "mask_lists: expected list 0 within the entries"),
        ("mask_entries", r"mask_entries: expected entry \d+ to name a block"),
    ],
)
def test_bad_contents_are_named_on_request(name, message, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    call = Call(RECORD, "cpu", packed(PACKED, PACKED, mask=partial(blocky, 438, 438)))
    call.run()
    call.arguments[name].fill_(1000)
    with pytest.raises(ValueError, match=message):
        call.run()


def with_gradients(function, given, upstream):
    leaves = {n: x.detach().requires_grad_() for n, x in given.items() if n in ("q", "k", "bias")}
    outputs = function(**given | leaves)
    return [*outputs, *gradients_of([x.cpu() for x in outputs], list(leaves.values()), upstream)]


def test_lse_is_differentiable(device):
    given = inputs(90, causal=True, return_lse=True, bias=normal(90, 90))
    upstream = [normal(2, 90, 4, 64), normal(2, 90, 4)]
    got = with_gradients(mg.attention, moved(given, device), upstream)
    assert_close(got, with_gradients(exact, given, upstream), 0.01)


@pytest.mark.parametrize("lead", [(), (2, 3)])
@pytest.mark.parametrize("planes", [(), (1, 1, 1), (3, 4), (2, 1, 1), (2, 3, 4)])
def test_any_leading_axes(lead, planes, device):
    planes = planes if lead else planes[-1:]
    given = inputs(
        20,
        30,
        batch=lead,
        bias=normal(*planes, 20, 30),
        mask=coin(*planes, 1, 30, heads=0.9),
        return_lse=True,
    )
    ids = [torch.arange(n).expand(*lead, n) % 2 for n in (20, 30)]
    upstream = [normal(*lead, 20, 4, 64), normal(*lead, 20, 4)]
    ours = moved(given, device) | {"segment_ids": [x.to(device) for x in ids]}
    wanted = with_gradients(exact, given | {"segment_ids": tuple(ids)}, upstream)
    assert_close(with_gradients(mg.attention, ours, upstream), wanted, 0.01)


def test_a_gradient_of_stride_0(device):
    given = inputs(causal=True)
    q = given["q"].requires_grad_()
    out = mg.attention(**moved(given, device) | {"q": q.to(device)})
    assert_close(
        torch.autograd.grad(out.sum(), q), torch.autograd.grad(exact(**given)[0].sum(), q), 0.01
    )


@pytest.mark.parametrize(("keyword", "setting"), [(False, False), (True, False), (False, True)])
def test_the_backward_pass_follows_pytorchs_determinism(keyword, setting, monkeypatch):
    calls, call = [], FRONTEND.call
    monkeypatch.setattr(
        FRONTEND, "call", lambda op, **given: calls.append(given) or call(op, **given)
    )
    given = inputs(9, deterministic=keyword, bias=normal(9, 9))
    given["q"].requires_grad_()
    out = mg.attention(**given)
    torch.use_deterministic_algorithms(setting)
    try:
        out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert calls[-1]["deterministic"] == (keyword or setting)
    assert "grad_bias" not in spec.ATTENTION.gradient.operators[0].outputs(calls[-1])


def test_autocast_lowers_float32_inputs(device):
    given = moved(inputs(dtype=torch.float32), device)
    with torch.autocast(device, torch.bfloat16):
        out = mg.attention(**given)
    assert_same_bits([out], [mg.attention(**moved(inputs(), device))])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": torch.float32}, "needs bfloat16 or float16"),
        ({"sizes": (60, 64)}, "multiples of 8 up to 256, got 60"),
        ({"sizes": (64, 264)}, "multiples of 8 up to 256, got 264"),
    ],
)
def test_a_gpu_says_what_it_cannot_take(options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        mg.attention(**moved(inputs(**options), "cuda"))


@pytest.mark.gpu
def test_offsets_past_32_bits():
    """The last batch of one projection that has more than 2^31 elements."""
    small = moved(inputs(256, heads=(1, 1), sizes=(128, 128), causal=True), "cuda")
    memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16, device="cuda")
    wide = {
        name: memory.as_strided((2, 256, 1, 128), (2**31, 384, 128, 1), 128 * n).copy_(small[name])
        for n, name in enumerate("qkv")
    }
    upstream = [normal(2, 256, 1, 128), normal(2, 256, 1)]
    function = partial(mg.attention, return_lse=True)
    got = with_gradients(function, small | wide, upstream)
    assert_close(got, with_gradients(function, small, upstream), 0)


@pytest.mark.gpu
def test_memory_is_linear_in_the_length():
    q = torch.randn(1, 2**17, 1, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mg.attention(q, q, q, window=(300, 0)).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 12 * q.nbytes


def test_jax_differentiates_lse_and_takes_a_pair_of_segment_ids(device):
    given = inputs(20, 30, dtype=torch.float16, return_lse=True)
    ids = tuple(torch.arange(n).expand(2, n).int() % 3 for n in (20, 30))
    upstream = [normal(2, 20, 4, 64).half(), normal(2, 20, 4)]
    wanted = with_gradients(exact, given | {"segment_ids": ids}, upstream)
    q, k, v, *rest = (
        jax.device_put(x.numpy(), jax.devices(device)[0])
        for x in (*(given[name] for name in "qkv"), *ids, *upstream)
    )
    function = partial(merganser.jax.attention, v=v, segment_ids=rest[:2], return_lse=True)
    outputs, pull_back = jax.vjp(function, q, k)
    got = [torch.tensor(np.asarray(x)) for x in (*outputs, *pull_back(tuple(rest[2:])))]
    assert_close(got, wanted, 2e-3)


@pytest.mark.parametrize(
    ("options", "loops"),
    [
        ({"segment_ids": runs(2, 20, 7), "bias": bias(4, 20, 20), "sinks": sinks()}, False),
        ({"mask": masks.Chunked(8)}, False),
        ({"bias": bias(2, 1, 20, 20)}, True),
        ({"mask": partial(coin, 2, 1, 20, 20)}, True),
    ],
)
def test_vmap_joins_the_batch_unless_a_bias_or_a_mask_has_one(options, loops, device):
    arrays, rest = split(inputs(20, dtype=torch.float16, **options), device)
    queries = jnp.stack([arrays["q"] * scale for scale in (1, -1, 0.5)])

    def results(q):
        out, pull_back = jax.vjp(
            lambda q, k: merganser.jax.attention(**arrays | {"q": q, "k": k}, **rest),
            q,
            arrays["k"],
        )
        return out, *pull_back(out)

    assert ("stablehlo.while" in jax.jit(jax.vmap(results)).lower(queries).as_text()) == loops
    looped = [jnp.stack(each) for each in zip(*map(results, queries), strict=True)]
    assert_close(to_torch(jax.vmap(results)(queries)), to_torch(looped), 1e-3)


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_a_mask_and_the_gradients(strict, device):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return mg.attention(q, k, v, mask=masks.Chunked(50), deterministic=True)

    given = moved(inputs(140), device)
    operands = tuple(given[name].requires_grad_() for name in "qkv")
    exported = torch.export.export(Layer(), operands, strict=strict).module()
    outputs = [layer(*operands) for layer in (exported, Layer())]
    assert_same_bits(*([out, *torch.autograd.grad(out, operands, out)] for out in outputs))
