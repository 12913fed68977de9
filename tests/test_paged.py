"""What the records of the operators on paged caches cannot say."""

from functools import cache, partial
from itertools import accumulate, product

import jax
import pytest
import torch

import in_jax
import merganser.jax
import merganser.torch as mg
from cases import PUBLIC, append, latent, merge, paged, public_function
from cases.latent import LATENT
from cases.paged import BF16, E4M3, FP16, PAGED, TOLERANCES, with_entries
from cases.record import assert_close, assert_same_bits, moved
from harness import Call, device_of, variants

RECORD = PAGED
INPUTS = {PAGED.name: paged.inputs, LATENT.name: latent.latent_inputs}
BAD_BOUNDARIES = [[0, 5, 3, 9], [0, 1, 7, 10], [-7, 2**31 - 1, -(2**31), 4]]


def each_variant(gpu_only=False):
    return pytest.mark.parametrize(
        ("record", "variant"),
        [
            pytest.param(record, *v.values, marks=v.marks, id=f"{record.name}-{v.values[0]}")
            for record in (PAGED, LATENT)
            for v in variants(record)
            if v.marks or not gpu_only
        ],
    )


def each_way(*records):
    """Each variant, and the lowering to XLA."""
    return pytest.mark.parametrize(
        ("record", "variant"),
        [
            pytest.param(record, *v.values, marks=v.marks, id=f"{record.name}-{v.values[0]}")
            for record in records
            for v in (*variants(record), pytest.param("xla"))
        ],
    )


@cache
def lowering(name, **options):
    [record] = (x for x in PUBLIC if x.name == name)
    return jax.jit(partial(public_function(merganser.jax, record), **options, implementation="xla"))


def run(record, variant, arguments):
    if variant != "xla":
        return Call(record, variant, arguments).run()
    arrays, options = in_jax.split(arguments, "cpu")
    return in_jax.to_torch(lowering(record.name, **options)(**arrays))


@each_variant()
def test_lse_is_accurate_and_minus_infinity_without_keys(record, variant):
    arguments = INPUTS[record.name]((900, 0, 2), [2, 1, 4], spare_tokens=(1, 1), return_lse=True)
    if record is PAGED:
        arguments["sinks"] = torch.tensor([0.5, -torch.inf, 30, -30])
    _, lse = run(record, variant, arguments)
    expected = record.reference(**arguments)[1]
    assert expected.isinf().any()
    torch.testing.assert_close(lse.cpu().double(), expected, rtol=0, atol=2e-5)


@each_variant(gpu_only=True)
@pytest.mark.parametrize("queries", [1, 3, 9])
def test_batch_invariant_bits_do_not_depend_on_the_batch(record, variant, queries):
    lengths, counts = [90] * 40 + [5000] + [300] * 23, [1] * 39 + [50, queries] + [2] * 23
    among = INPUTS[record.name](lengths, counts, batch_invariant=True, return_lse=True)
    own = slice(sum(counts[:40]), sum(counts[:41]))
    alone = among | {
        "q": among["q"][:, own],
        "page_table": torch.nn.functional.pad(among["page_table"][40:41], (0, 2000)),
        "kv_lens": among["kv_lens"][40:41],
        "cu_seqlens_q": None,
    }
    out, lse = run(record, variant, among)
    assert_same_bits(
        run(record, variant, alone), [out[:, own].contiguous(), lse[:, own].contiguous()]
    )


def test_the_lowering_is_batch_invariant_too():
    among = paged.inputs((90, 1300, 2000), [20, 3, 1], batch_invariant=True, return_lse=True)
    alone = among | {
        "q": among["q"][:, 20:23],
        "page_table": among["page_table"][1:2, :82],
        "kv_lens": among["kv_lens"][1:2],
        "cu_seqlens_q": None,
    }
    expected = [x[:, 20:23].contiguous() for x in run(PAGED, "xla", among)]
    assert_same_bits(run(PAGED, "xla", alone), expected)


@each_variant(gpu_only=True)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_graph_replays_with_new_lengths_and_boundaries(record, variant, batch_invariant):
    arguments = INPUTS[record.name]((2500, 2500), [64, 64], batch_invariant=batch_invariant)
    call = Call(record, variant, arguments)
    graph = call.capture()
    for lengths, boundaries in (([2400, 130], [0, 1, 128]), ([0, 2500], [3, 5, 6])):
        for name, values in (("kv_lens", lengths), ("cu_seqlens_q", boundaries)):
            arguments[name] = torch.tensor(values, dtype=torch.int32)
            call.arguments[name].copy_(arguments[name])
        replayed = call.run(graph.replay)
        assert_same_bits(replayed, call.run())
        assert_close(replayed, record.reference(**arguments), TOLERANCES[BF16])


@each_way(PAGED, LATENT)
@pytest.mark.parametrize("boundaries", BAD_BOUNDARIES)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_bad_boundaries_give_nan(record, variant, boundaries, batch_invariant):
    arguments = INPUTS[record.name](
        (1100, 30, 5), [1, 6, 2], 2, unused=0.0, return_lse=True, batch_invariant=batch_invariant
    )
    arguments["cu_seqlens_q"] = torch.tensor(boundaries, dtype=torch.int32)
    assert all(x.isnan().all() for x in run(record, variant, arguments))


@each_way(PAGED, LATENT)
@pytest.mark.parametrize("page_size", [3, 64])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_bad_length_or_page_gives_nan_to_the_queries_that_it_touches(
    record, variant, page_size, batch_invariant
):
    lengths = (1500, 1500, 193, 9, 9, 70)
    arguments = INPUTS[record.name](
        lengths, 2, 2, page_size=page_size, return_lse=True, batch_invariant=batch_invariant
    )
    expected = record.reference(**arguments)
    pages = len(arguments["k_cache" if record is PAGED else "cache"])
    table = arguments["page_table"]
    table[1, 7], table[2, 192 // page_size] = pages, 2**31 - 1
    arguments["kv_lens"][3:5] = torch.tensor([-1, table.shape[1] * page_size + 1])
    bad = torch.tensor([[0, 0], [1, 1], [0, 1], [1, 1], [1, 1], [0, 0]]).bool()
    results = [x.cpu() for x in run(record, variant, arguments)]
    assert all(x[bad].isnan().all() for x in results)
    assert_close([x[~bad] for x in results], [x[~bad] for x in expected], TOLERANCES[BF16])


@each_way(PAGED, LATENT)
@pytest.mark.parametrize("queries", [1, [1, 20]])
@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf])
def test_a_bad_scale_on_the_device_gives_nan(record, variant, queries, scale):
    arguments = INPUTS[record.name]((700, 30), queries)
    for name in ("k_scale", "v_scale") if record is PAGED else ("kv_scale",):
        assert run(record, variant, arguments | {name: torch.tensor(scale)})[0].isnan().all()


@pytest.mark.parametrize("queries", [2, [1, 2]])
def test_scaled_rows_are_read_as_they_were_appended(device, queries):
    plain = latent.latent_inputs((70, 300), queries, unused=0.0)
    latents = plain["cache"].flatten(0, 1).to(device)
    rows = torch.empty(*plain["cache"].shape[:2], 656, dtype=torch.uint8, device=device)
    mg.append_to_latent_cache(latents, rows, slot_mapping=torch.arange(len(latents), device=device))
    plain["cache"] = latent.latents_of(latent.scaled_rows(plain["cache"]), BF16)
    out = mg.mla_attention(**moved(plain, device) | {"cache": rows})
    assert_close([out], LATENT.reference(**plain), TOLERANCES[BF16])


@each_variant()
def test_indices_are_not_cut_to_32_bits(record, variant):
    arguments = INPUTS[record.name]((70, 30), index_dtype=torch.int64)
    arguments["page_table"][0, 0] += 2**32
    arguments["kv_lens"][1] += 2**32
    assert run(record, variant, arguments)[0].isnan().all()


@each_way(PAGED, LATENT)
def test_a_request_of_negative_pages_has_no_keys(record, variant):
    arguments = INPUTS[record.name]((1500, 9), 1, 2, return_lse=True)
    arguments["page_table"].fill_(-1)
    out, lse = run(record, variant, arguments)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@each_way(append.APPEND_LATENT)
@pytest.mark.parametrize("boundaries", BAD_BOUNDARIES)
def test_bad_boundaries_append_nothing_but_nan(record, variant, boundaries):
    arguments = append.latent_append_inputs((70, 30, 5), [1, 6, 2], 8)
    arguments["page_table"] %= len(arguments["cache"])
    arguments["cu_seqlens_q"] = torch.tensor(boundaries, dtype=torch.int32)
    before = arguments["cache"].clone()
    [after] = run(record, variant, arguments)
    assert (after.isnan().cpu() | (after.cpu() == before)).all()


@each_way(PAGED, LATENT)
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("logit", [1e7, -1e7, 1e30])
def test_huge_equal_logits_give_the_mean(record, variant, batch_invariant, logit):
    """The long request is cut into unequal pieces."""
    arguments = INPUTS[record.name]((1100, 70), 3, 2, batch_invariant=batch_invariant)
    keys = arguments["k_cache" if record is PAGED else "cache"]
    keys[..., -1] = 3
    arguments["q"].zero_()
    expected = record.reference(**arguments)
    arguments["q"][..., -1] = logit
    assert_close(run(record, variant, arguments), expected, TOLERANCES[BF16])


@each_way(PAGED)
@pytest.mark.parametrize("lengths", [(1100, 9), (200, 9)])
def test_huge_sinks_have_their_exact_share(record, variant, lengths):
    arguments = paged.inputs(lengths, scale=0.25)
    arguments["k_cache"][..., -1] = 4
    arguments["q"].zero_()[..., -1] = 2.0**23
    arguments["sinks"] = torch.tensor([2.0**23, 2.0**23 + 6, 3e38, -3e38])
    assert_close(run(record, variant, arguments), record.reference(**arguments), TOLERANCES[BF16])


@each_way(PAGED)
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("heads", "size"), [(4, 64), (4, 128), (48, 128), (4, 256)])
def test_nan_in_a_float8_cache_reaches_what_it_should(record, variant, dtype, heads, size):
    arguments = paged.inputs((600,) * 5, 1, heads, 2, size, dtype=dtype, **paged.FLOAT8)
    # So that sm90 takes few rows too.
    arguments["batch_invariant"] = variant == "sm90"
    expected = record.reference(**arguments)[0]
    for b, (name, bits) in enumerate(product(paged.CACHES, (0x7F, 0xFF))):
        page, channel = arguments["page_table"][b, 11 * b], size - 1 - 9 * b
        arguments[name].view(torch.uint8)[page, 5 * b, 0, channel] = bits
        expected[b, :, : heads // 2, channel if name == "v_cache" else slice(None)] = torch.nan
    out = run(record, variant, arguments)[0].cpu()
    assert torch.equal(out.isnan(), expected.isnan())
    assert_close([out.nan_to_num()], [expected.nan_to_num()], TOLERANCES[dtype])


@each_way(append.APPEND)
def test_nan_is_appended_to_float8_as_nan(record, variant):
    arguments = append.append_inputs(**paged.FLOAT8)
    arguments["k"][0, 1, 0, 3], arguments["v"][2, 0, 1, 8] = torch.nan, -torch.nan
    expected = record.reference(**arguments)
    assert [int(x.isnan().sum()) for x in expected] == [1, 1]
    for got, wanted in zip(run(record, variant, arguments), expected, strict=True):
        torch.testing.assert_close(got.cpu().double(), wanted, rtol=0, atol=0, equal_nan=True)


@each_variant(gpu_only=True)
def test_pages_beyond_32_bit_offsets(record, variant):
    low = moved(INPUTS[record.name]((700, 33), 2, page_size=32), "cuda")
    caches = [name for name in low if name.endswith("cache")]
    first = max(2**32 // low[caches[0]][0].numel(), 2**18)
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB")
    used = len(low[caches[0]])
    pool = low[caches[0]].new_empty(first + 2 * used, *low[caches[0]].shape[1:])
    high = low | {"page_table": low["page_table"] + first}
    for i, name in enumerate(caches):
        high[name] = pool[i * used :][: first + used]
        high[name][first:] = low[name]
    attend = getattr(mg, record.name)
    assert_same_bits(
        [attend(**high, implementation=variant)], [attend(**low, implementation=variant)]
    )


@each_variant(gpu_only=True)
def test_65536_requests(record, variant):
    arguments = INPUTS[record.name]((3, 40, 0, 17), 1, 8)
    few = moved(arguments, "cuda") | {"implementation": variant}
    many = few | {name: torch.cat([few[name]] * 16384) for name in ("q", "page_table", "kv_lens")}
    out = getattr(mg, record.name)(**many).unflatten(0, (16384, -1))
    assert (out == out[0]).all()
    assert_close([out[0]], record.reference(**arguments), TOLERANCES[BF16])


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("variant", variants(PAGED))
def test_every_finite_float8_value_is_read_exactly(dtype, variant):
    device = device_of(variant)
    cache = torch.arange(256, dtype=torch.uint8).view(2, 1, 1, 128)
    cache = cache.masked_fill(cache % 128 == 127, 0).view(E4M3).to(device)
    table = torch.arange(2, device=device)[:, None]
    q = torch.eye(128, dtype=dtype, device=device).expand(2, 1, -1, -1)
    out, lse = mg.paged_attention(
        q,
        cache,
        cache,
        table,
        torch.ones_like(table[:, 0]),
        scale=1.0,
        return_lse=True,
        implementation=variant,
    )
    assert (out == cache.to(dtype)).all()
    torch.testing.assert_close(lse.flatten(), cache.float().flatten(), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("window", [(16, 0), [16, 8], (3, None), (None, 2), (-1, -1)])
def test_a_pair_is_the_window_of_attention(window, device):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, n, 2, 64, generator=generator).to(device, FP16) for n in (12, 32, 32))
    tables = torch.tensor([[0]], device=device), torch.tensor([32], device=device)
    out = mg.paged_attention(q, k, v, *tables, window=window)
    assert_close([out], [mg.attention(q, k, v, window=window)], 2 * TOLERANCES[FP16])


def test_appending_in_steps_gives_causal_attention(device):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 50, 2, 64, generator=generator).to(device, FP16) for _ in range(3))
    # Keys and values share each page.
    caches = torch.full((8, 2, 8, 2, 64), torch.nan, dtype=FP16, device=device).unbind(1)
    table = torch.randperm(8, generator=generator).to(device)[None]
    steps, outputs = [30, 1, 1, 18], []
    for count, end in zip(steps, accumulate(steps), strict=True):
        tables, new = (table, torch.tensor([end], device=device)), slice(end - count, end)
        assert mg.append_to_cache(k[:, new], v[:, new], *caches, *tables) is None
        outputs.append(mg.paged_attention(q[:, new], *caches, *tables))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.cpu().double().transpose(1, 2) for x in (q, k, v)), is_causal=True
    )
    assert_close([torch.cat(outputs, 1)], [expected.transpose(1, 2)], TOLERANCES[FP16])


def test_merging_a_prefix_and_a_suffix_gives_the_whole(device):
    arguments = paged.inputs((100, 64, 65), dtype=FP16, return_lse=True)
    whole = moved(arguments, device)
    table, lengths = whole["page_table"], whole["kv_lens"]
    prefix = mg.paged_attention(**whole | {"kv_lens": torch.full_like(lengths, 64)})
    suffix = mg.paged_attention(**whole | {"page_table": table[:, 4:], "kv_lens": lengths - 64})
    assert_close(
        mg.merge_attention(*prefix, *suffix), paged.reference(**arguments), 2 * TOLERANCES[FP16]
    )


@pytest.mark.parametrize("variant", variants(merge.MERGE))
def test_merging_two_empty_rows_gives_an_empty_row(variant):
    out = torch.full((1, 2, 3, 8), torch.nan, device=device_of(variant))
    lse = out.new_full((1, 2, 3), -torch.inf)
    merged, total = mg.merge_attention(out, lse, out, lse, implementation=variant)
    assert (merged == 0).all()
    assert torch.equal(total, lse)


@pytest.mark.parametrize(
    ("name", "entry", "message"),
    [
        ("page_table", (1, 1, 10), r"page_table: expected entry \[1, 1\] in \[0, 10\), .* got 10"),
        ("kv_lens", (2, 97), r"kv_lens: expected entry 2 in \[0, 96\], got 97"),
        ("cu_seqlens_q", (1, 9), r"cu_seqlens_q: expected entry 1 in \[0, 4\], got 9"),
    ],
)
def test_contents_are_checked_on_request(name, entry, message, device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    for function, inputs in (
        (mg.paged_attention, paged.inputs),
        (mg.mla_attention, latent.latent_inputs),
        (mg.append_to_cache, append.append_inputs),
        (mg.append_to_latent_cache, append.latent_append_inputs),
    ):
        arguments = moved(inputs((70, 30, 5), [1, 2, 1], page_size=16), device)
        function(**arguments)  # Unused entries of the table hold bad ids.
        with pytest.raises(ValueError, match=message):
            function(**arguments | {name: with_entries(entry)(arguments[name])})


def test_negative_pages_pass_the_check(device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    arguments = paged.inputs()
    arguments["page_table"] = paged.with_holes(arguments["page_table"])
    out = mg.paged_attention(**moved(arguments, device))
    assert_close([out], paged.reference(**arguments), TOLERANCES[BF16])


def test_two_tokens_with_one_slot_are_named_on_request(device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    for function, inputs in (
        (mg.append_to_cache, append.append_inputs),
        (mg.append_to_latent_cache, append.latent_append_inputs),
    ):
        arguments = moved(inputs((70, 30, 5)), device)
        arguments["page_table"][:2] = 3  # These two share a page, but no slot.
        arguments["page_table"][2] = -1
        function(**arguments)
        arguments["page_table"][2] = 3
        message = "slot 4 of page 3 for key 68 of request 0 and key 4 of request 2"
        with pytest.raises(ValueError, match=f"page_table: .*{message}"):
            function(**arguments)


def test_a_table_of_too_many_keys_is_refused():
    arguments = paged.inputs()
    table = arguments["page_table"][:, :1].expand(-1, 2**26)
    with pytest.raises(ValueError, match="page_table: expected at most 1073741823 keys"):
        mg.paged_attention(**arguments | {"page_table": table})
