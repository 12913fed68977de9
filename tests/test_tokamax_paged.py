"""Tokamax's layouts of paged caches, against the float64 reference of the records."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from cases import append, paged
from cases.latent import latent_reference
from cases.paged import PAGED as RECORD  # noqa: F401
from cases.record import assert_close
from merganser.compat import tokamax

# The last request is padding, and so are its two tokens.
LENGTHS, QUERIES, DISTRIBUTION = (70, 33, 9, 20), [1, 5, 9, 2], [1, 1, 3]


def to_torch(x):
    return torch.tensor(np.asarray(x, np.float32))


def calls(function, tensors, tables, device, cache_dtype="bfloat16"):
    """The last of `tensors` is the cache. Also returns the tables without the padding."""
    dtypes = ["bfloat16"] * (len(tensors) - 1) + [cache_dtype]
    arrays = [jnp.asarray(x.float().numpy(), d) for x, d in zip(tensors, dtypes, strict=True)]
    indices = [tables[name].flatten().numpy() for name in ("kv_lens", "page_table", "cu_seqlens_q")]
    given = jax.device_put([*arrays, *indices, np.int32(DISTRIBUTION)], jax.devices(device)[0])
    live = {name: tables[name][:-1] for name in ("kv_lens", "page_table", "cu_seqlens_q")}
    return map(to_torch, jax.jit(function)(*given)), live


@pytest.mark.parametrize(
    ("key_heads", "size", "dtype", "packing"),
    [(2, 128, "bfloat16", 2), (3, 64, "float8_e4m3fn", 4)],
)
@pytest.mark.parametrize("q_scale", [None, 2**-8])
def test_ragged_paged_attention(key_heads, size, dtype, packing, q_scale, device):
    given = append.append_inputs(
        LENGTHS, QUERIES, key_heads, size, cache_dtype=getattr(torch, dtype)
    )
    generator = torch.Generator().manual_seed(2)
    q = torch.randn(sum(QUERIES), 2 * key_heads, size, generator=generator).bfloat16()
    sinks = torch.randn(2 * key_heads, generator=generator)

    def packed(k_cache, v_cache):
        rows = torch.stack([k_cache.float(), v_cache.float()], 3).flatten(2, 3)
        rows = torch.nn.functional.pad(rows, (0, -size % 128, 0, -2 * key_heads % packing))
        return rows.unflatten(2, (-1, packing))

    scales = {"k_scale": 0.5, "v_scale": 2.0}
    function = partial(
        tokamax.ragged_paged_attention,
        attention_sink=sinks.numpy(),
        sm_scale=0.2,
        sliding_window=21,
        soft_cap=3.0,
        q_scale=q_scale,
        return_lse=True,
        **scales,
    )
    tensors = [q, given["k"][0], given["v"][0], packed(given["k_cache"], given["v_cache"])]
    (out, cache, lse), live = calls(function, tensors, given, device, dtype)

    caches = append.append_reference(**given | live)
    assert torch.equal(cache, packed(*caches))
    options = {"scale": 0.2, "window": 20, "softcap": 3.0, "sinks": sinks, "return_lse": True}
    if q_scale and dtype == "float8_e4m3fn":  # Some saturate.
        q = (q / q_scale).clamp(-448, 448).to(paged.E4M3).double() * q_scale
    expected = paged.reference(q[None], *caches, **live, **options, **scales)
    assert_close([out], [expected[0][0]], 2**-8)
    torch.testing.assert_close(lse, expected[1][0].float())


@pytest.mark.parametrize(
    ("dtype", "window", "v_scale"),
    [("bfloat16", None, None), ("bfloat16", 1, None), ("float8_e4m3fn", 21, 3.0)],
)
def test_multi_head_latent_attention(dtype, window, v_scale, device):
    given = append.latent_append_inputs(LENGTHS, QUERIES, cache_dtype=getattr(torch, dtype))
    q = torch.randn(sum(QUERIES), 4, 576, generator=torch.Generator().manual_seed(2)).bfloat16()

    def slots_last(cache):
        return torch.nn.functional.pad(cache.float(), (0, 64)).mT

    queries = [q[..., :512].transpose(0, 1), q[..., 512:]]
    tensors = [*queries, *given["latent"][0].split(512, -1), slots_last(given["cache"])]
    options = {"sm_scale": 0.1, "k_scale": 0.5, "v_scale": v_scale, "sliding_window": window}
    function = partial(tokamax.multi_head_latent_attention, **options)
    (out, cache), live = calls(function, tensors, given, device, dtype)

    expected = append.appended(given["latent"], given["cache"], 1.0, **live)
    assert torch.equal(cache, slots_last(expected))
    [attended] = latent_reference(
        q[None], expected, **live, scale=0.05, window=window and window - 1
    )
    assert_close([out], [attended[0].transpose(0, 1) * (v_scale or 1)], 2**-8)


def test_latent_attention_gives_float8_queries_a_float8_result():
    """Each query sees one key, so the result is that key's latent."""
    latents = (jnp.arange(3 * 512).reshape(3, 512) / 4).astype(jnp.float8_e4m3fn)
    queries = jnp.ones((1, 3, 512), latents.dtype), jnp.ones((3, 1, 64), latents.dtype)
    cache = jnp.zeros((1, 640, 16), latents.dtype)
    tables = map(jnp.int32, ([3], [0], [0, 3], [0, 0, 1]))
    out, _ = tokamax.multi_head_latent_attention(
        *queries, latents, latents[:, :64], cache, *tables, sliding_window=1
    )
    assert out.dtype == latents.dtype
    assert torch.equal(to_torch(out[0]), to_torch(latents))


@pytest.mark.parametrize(
    ("function", "option", "value"),
    [
        (tokamax.ragged_paged_attention, "use_causal_mask", False),
        (tokamax.ragged_paged_attention, "kv_layout", "seq_along_lane"),
        (tokamax.ragged_paged_attention, "cp_group_size", 2),
        (tokamax.multi_head_latent_attention, "soft_cap", 30.0),
        (tokamax.multi_head_latent_attention, "v_scale", 0.0),
        (tokamax.ragged_paged_attention, "mask_value", -5.0),
        (tokamax.multi_head_latent_attention, "mask_value", 0.0),
    ],
)
def test_an_unsupported_option_names_itself(function, option, value):
    with pytest.raises(NotImplementedError, match=f"^{option}: "):
        function(*[jnp.zeros(1)] * 9, **{option: value})
