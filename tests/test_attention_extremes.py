"""Attention at the ends of float32: huge logits, and NaN or infinity that a query does not see."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases.attention import (
    RECORD,
    TOLERANCES,
    exact,
    inputs,
    left_padding_bias,
    normal,
)
from cases.attention_reference import DIFFERENTIABLE
from cases.record import assert_close, gradients_of, moved
from harness import device_of, variants
from in_jax import split, to_torch
from merganser import masks

BF16, FP16 = torch.bfloat16, torch.float16
each_tier = pytest.mark.parametrize("tier", [*variants(RECORD), "xla"])


def leaves_of(given):
    return [name for name in DIFFERENTIABLE if name in given]


def with_torch(function, given, upstream):
    leaves = {name: given[name].detach().requires_grad_() for name in leaves_of(given)}
    out, lse = (x.cpu() for x in function(**given | leaves))
    outputs = [out, lse.where(lse != -torch.inf, 0)][: len(upstream)]
    gradients = gradients_of(outputs, list(leaves.values()), upstream)
    return {"out": out.detach(), "lse": lse.detach()} | dict(zip(leaves, gradients, strict=True))


@partial(jax.jit, static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})
def xla_step(options, arrays, cotangents):
    def outputs(leaves):
        call = arrays | leaves | dict(options)
        results = merganser.jax.attention(**call, return_lse=True, implementation="xla")
        return list(results[: len(cotangents)]), results

    leaves = {name: arrays[name] for name in leaves_of(arrays)}
    _, pull_back, (out, lse) = jax.vjp(outputs, leaves, has_aux=True)
    return {"out": out, "lse": lse} | pull_back(cotangents)[0]


def with_xla(given, upstream):
    arrays, options = split(given, "cpu")
    cotangents = list(split(dict(enumerate(upstream)), "cpu")[0].values())
    named = xla_step(tuple(options.items()), arrays, cotangents)
    return dict(zip(named, to_torch(list(named.values())), strict=True))


def results(tier, given, *upstream):
    """The output, lse and the gradients, by their inputs' names."""
    if tier == "xla":
        return with_xla(given, upstream)
    attention = partial(mg.attention, implementation=tier)

    def function(**call):
        out, lse = attention(**call, return_lse=True)
        return out if len(upstream) == 2 else attention(**call), lse

    got = with_torch(function, moved(given, device_of(tier)), upstream)
    return {name: x.cpu() for name, x in got.items()}


def wanted(given, *upstream):
    wide = given | {name: given[name].double() for name in leaves_of(given)}
    return with_torch(exact, wide, [x.double() for x in upstream])


def upstream_of(given):
    return normal(*given["q"].shape[:3], given["v"].shape[3], seed=6, dtype=given["q"].dtype)


def check(tier, given, *upstream, names=None):
    upstream = upstream or (upstream_of(given),)
    got, exactly = results(tier, given, *upstream), wanted(given, *upstream)
    for name in names or ["out", *leaves_of(given)]:
        assert_close([got[name]], [exactly[name]], 2 * TOLERANCES[given["q"].dtype])
    return got


def offset_scores(queries, keys, rows, sign=1, **options):
    """Whole scores, which float32 holds exactly, with 2^22 added to those of some queries."""
    given = inputs(queries, keys, **{"heads": (2, 1), "batch": 1} | options)
    for name in "qk":
        given[name] = given[name].round().clamp(-1, 1)
    given["q"][..., 0] = 0
    given["q"][:, rows, :, 0], given["k"][..., 0] = 2048 * sign, 2048
    return given


SOME, ALL = slice(50, 150), slice(None)
OFFSETS = {
    "causal": partial(offset_scores, 300, 300, SOME, causal=True, scale=0.3, batch=2),
    "negative": partial(offset_scores, 70, 400, ALL, -1, sizes=(128, 128), scale=0.1, dtype=FP16),
    "negative_scale": partial(offset_scores, 200, 200, SOME, sizes=(256, 256), scale=-0.125),
    "packed": partial(
        offset_scores,
        260,
        260,
        SOME,
        sizes=(192, 128),
        cu_seqlens_q=torch.tensor([3, 90, 90, 255], dtype=torch.int32),
    ),
    "blocks": partial(
        offset_scores,
        300,
        300,
        SOME,
        sizes=(40, 72),
        mask=torch.arange(300)[:, None] // 110 >= torch.arange(300) // 110,
    ),
    "summed_in_any_order": partial(offset_scores, 130, 900, SOME, deterministic=False),
}


@each_tier
@pytest.mark.parametrize(
    "case", [pytest.param(x, marks=[pytest.mark.sanitize] * (x == "packed")) for x in OFFSETS]
)
def test_an_offset_of_the_scores_changes_nothing(case, tier):
    given = OFFSETS[case]()
    upstream = upstream_of(given)
    got, exactly = results(tier, given, upstream), wanted(given, upstream)
    # A query with no offset takes the usual path, as in any flash attention. Its gradient along
    # the keys' common 2048 is that much of a sum which is zero but for the output's rounding.
    got["q"][..., 0] *= given["q"][..., 0] != 0
    for name in ("out", *leaves_of(given)):
        assert_close([got[name]], [exactly[name]], 2 * TOLERANCES[given["q"].dtype])


@each_tier
@pytest.mark.parametrize(("size", "dtype"), [(1000, FP16), (60000, FP16), (1e15, BF16)])
def test_huge_equal_scores_give_the_mean(size, dtype, tier):
    given = inputs(256, heads=(1, 1), sizes=(128, 128), batch=1, dtype=dtype)
    given |= dict.fromkeys("qk", torch.full_like(given["q"], size))
    check(tier, given, names=["out", "lse", "v"])


@each_tier
@pytest.mark.parametrize("value", [-1e9, torch.finfo(BF16).min, torch.finfo(torch.float32).min])
def test_rows_under_a_huge_bias_are_means(value, tier):
    given = inputs(200, heads=(2, 1), batch=1, bias=left_padding_bias(200, 70, value))
    upstream = upstream_of(given), normal(1, 200, 2)
    got = results(tier, given, *upstream)
    # In float32, each of these values absorbs the scores. In float64, only the lowest do.
    exactly = wanted(given | {"bias": left_padding_bias(200, 70, -1e38)}, *upstream)
    for name in ["out", *leaves_of(given)]:
        assert_close([got[name]], [exactly[name]], 0.01)
    torch.testing.assert_close(got["lse"][:, :70], torch.full((1, 70, 2), value))


@each_tier
def test_sinks_among_huge_logits_have_their_gradients(tier):
    given = offset_scores(150, 150, ALL, heads=(4, 1), scale=0.125)
    given["sinks"] = torch.tensor([2**19 + 4, 2**19 + 6, 3e38, -3e38])
    check(tier, given, upstream_of(given), normal(1, 150, 4))
    check(tier, given, names=["sinks"])


def two_sequences(how, sizes, length, boundary, **options):
    """The tokens on each side of `boundary` see only their own side."""
    ids = (torch.arange(length) >= boundary).int()
    same = ids[:, None] == ids
    hiding = {
        "segment_ids": {"segment_ids": ids[None]},
        "cu_seqlens": {"cu_seqlens_q": torch.tensor([0, boundary, length], dtype=torch.int32)},
        "mask": {"mask": same},
        "bias": {"bias": torch.zeros(length, length).where(same, -torch.inf)},
    }
    return inputs(length, heads=(2, 1), sizes=sizes, batch=1, **hiding[how], **options)


APART = {
    "segment_ids": partial(two_sequences, "segment_ids", (64, 64), 200, 77, causal=True),
    "segment_ids_D256": partial(two_sequences, "segment_ids", (256, 256), 140, 65, dtype=FP16),
    "segment_ids_in_any_order": partial(
        two_sequences, "segment_ids", (128, 128), 820, 417, deterministic=False
    ),
    "cu_seqlens": partial(two_sequences, "cu_seqlens", (128, 128), 200, 77),
    "mask": partial(two_sequences, "mask", (192, 128), 200, 131),
    "bias": partial(two_sequences, "bias", (64, 64), 150, 40, softcap=5.0),
}


def cases_apart():
    """The long one is there for a kernel of the GPU."""
    for tier in [*variants(RECORD), pytest.param("xla")]:
        for case in APART:
            if "any_order" not in case or tier.marks:
                marks = [*tier.marks, *[pytest.mark.sanitize] * (case == "segment_ids")]
                yield pytest.param(case, *tier.values, marks=marks)


@pytest.mark.parametrize(("case", "tier"), list(cases_apart()))
def test_what_is_not_finite_stays_in_its_own_sequence(case, tier):
    given = APART[case]()
    boundary, upstream = APART[case].args[3], upstream_of(given)
    exactly = wanted(given, upstream)
    first, second = slice(boundary), slice(boundary, None)
    for name, value, row, own, others in [
        ("q", torch.nan, boundary, second, first),
        ("k", torch.inf, boundary - 1, first, second),
        ("k", torch.nan, boundary, second, first),
        ("v", torch.nan, boundary - 1, first, second),
        ("v", -torch.inf, boundary, second, first),
        ("upstream", torch.nan, boundary - 1, first, second),
    ]:
        spoilt = given | {"upstream": upstream}
        spoilt[name] = spoilt[name].clone()
        spoilt[name][0, row, 0, 5] = value
        gradient = spoilt.pop("upstream")
        got = results(tier, spoilt, gradient)
        for result in ("out", "q", "k", "v"):
            tolerance = 2 * TOLERANCES[given["q"].dtype]
            assert_close([got[result][:, others]], [exactly[result][:, others]], tolerance)
        if "bias" in got:
            assert_close([got["bias"][others]], [exactly["bias"][others]], 0.01)
            assert not got["bias"][own, others].any()
        if name == "v":
            seen = got["out"][0, row, 0]
            torch.testing.assert_close(seen[5].item(), value, equal_nan=True)
            assert seen[6:].isfinite().all()
        elif np.isnan(value):
            assert got["v" if name == "upstream" else "out"][0, row, 0, 5].isnan()


@each_tier
@pytest.mark.parametrize("garbage", [torch.nan, torch.finfo(BF16).max])
@pytest.mark.parametrize("as_object", [False, True])
def test_padded_keys_and_values_may_hold_anything(as_object, garbage, tier):
    kept = torch.arange(300) < torch.tensor([170, 3]).view(2, 1, 1, 1)
    given = inputs(70, 300, (2, 1), mask=kept)
    upstream = upstream_of(given)
    exactly = wanted(given, upstream)
    for name in "kv":
        given[name][~kept[:, 0, 0]] = garbage
    got = results(tier, given | ({"mask": masks.Dense(kept)} if as_object else {}), upstream)
    for name in ("out", "q", "k", "v"):
        assert_close([got[name]], [exactly[name]], 0.01)
