"""Tokamax's dot_product_attention and splash_attention, against float64."""

from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from cases.attention import RECORD, coin, exact, inputs, normal, runs, sinks  # noqa: F401
from cases.record import assert_close
from merganser import masks
from merganser.compat import tokamax
from test_jax import split, to_torch

splash = tokamax.splash_attention


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (20, 50), (50, 20)])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True},
        {"local_window_size": 4, "scale": 0.3},
        {"is_causal": True, "local_window_size": (7, 3)},
        {"query_seq_lengths": np.array([9, 18]), "key_value_seq_lengths": np.array([15, 3])},
    ],
    ids=["causal", "window", "causal_window", "lengths"],
)
def test_dot_product_attention_aligns_the_first_query_with_the_first_key(
    queries, keys, options, device
):
    given = inputs(queries, keys, dtype=torch.float16, bias=normal(1, 4, queries, keys))
    mask, i, j = coin(2, 1, 1, keys, heads=0.9), torch.arange(queries)[:, None], torch.arange(keys)
    before, after = np.broadcast_to(options.get("local_window_size", 99), 2)
    seen = mask & (j >= i - before) & (j <= i + (0 if options.get("is_causal") else after))
    for name, positions in (("query_seq_lengths", i), ("key_value_seq_lengths", j)):
        seen &= positions < torch.tensor(options.get(name, [99])).view(-1, 1, 1, 1)
    wanted, _ = exact(**given, mask=seen, scale=options.get("scale"), softcap=5.0)

    arrays = [*(given[name] for name in ("q", "k", "v", "bias")), mask]
    arrays = [jax.device_put(x.numpy(), jax.devices(device)[0]) for x in arrays]
    got = jax.jit(partial(tokamax.dot_product_attention, logits_soft_cap=5.0, **options))(*arrays)
    assert_close([torch.tensor(np.asarray(got))], [wanted], 1e-3)


def test_dot_product_attention_ignores_nan_past_the_lengths(device):
    lengths = np.array([9, 18])
    padding = (np.arange(20) >= lengths[:, None])[..., None, None]
    arrays = split(inputs(20, dtype=torch.float16), device)[0].values()
    function = partial(
        tokamax.dot_product_attention, query_seq_lengths=lengths, key_value_seq_lengths=lengths
    )

    def results(filler):
        out, pull_back = jax.vjp(function, *(jnp.where(padding, filler, x) for x in arrays))
        return to_torch([out, *pull_back(jnp.where(padding, filler, out))])

    assert_close(results(np.nan), results(0), 1e-3)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"q_sharding": "heads"}, NotImplementedError),
        ({"local_window_size": (3, -1)}, NotImplementedError),
        ({"implementation": "flash"}, ValueError),
    ],
)
def test_dot_product_attention_names_what_it_lacks(options, error):
    x = jnp.zeros((1, 8, 2, 64))
    with pytest.raises(error, match=f"^{next(iter(options))}: "):
        tokamax.dot_product_attention(x, x, x, **options)


class Striped:
    """A mask of a user's own, which can only be sliced."""

    def __init__(self, shape):
        self.shape = shape

    def __getitem__(self, index):
        return (np.indices(self.shape).sum(0) % 3 == 0)[index]


def splash_masks(queries, keys):
    """The options that give each, and its booleans."""
    shape, i, j = (queries, keys), torch.arange(queries)[:, None], torch.arange(keys)
    booleans = coin(2, queries, keys)
    traced = partial(SimpleNamespace, q_seq_axis=None, is_causal=True, offset=2)
    yield {"is_causal": True}, j <= i
    for mask, seen in [
        (splash.CausalMask(shape, -5) & splash.FullMask(shape), j <= i - 5),
        (splash.LocalMask(shape, (9, 2), 4), (i - 5 <= j) & (j <= i + 6)),
        (
            splash.ChunkedCausalMask(shape, 50) | splash.NumpyMask(booleans[0].numpy()),
            (j <= i) & (i // 50 == j // 50) | booleans[0],
        ),
        (Striped(shape), (i + j) % 3 == 0),
        (masks.Causal(), j <= i + keys - queries),
        (booleans.numpy(), booleans[:, None]),
        (traced(bool_mask=None), j <= i + 2),
        (traced(bool_mask=booleans.numpy()), booleans[:, None] & (j <= i + 2)),
    ]:
        yield {"mask": mask}, seen


def heads_first(given, device):
    return list(split({name: given[name].transpose(1, 2) for name in "qkv"}, device)[0].values())


@pytest.mark.parametrize(("queries", "keys"), [(70, 140), (140, 70)])
def test_splash_attention_takes_each_kind_of_mask(queries, keys, device):
    given = inputs(queries, keys, heads=(2, 1), sizes=(8, 8), dtype=torch.float16)
    for options, seen in splash_masks(queries, keys):
        got = jax.jit(partial(splash, **options))(*heads_first(given, device))
        wanted, _ = exact(**given, mask=seen, scale=1)
        assert_close(to_torch([got]), [wanted.transpose(1, 2)], 1e-3)


def test_splash_attention_takes_one_head_of_keys_with_segments_and_sinks(device):
    given = inputs(heads=(4, 1), dtype=torch.float16, sinks=sinks())
    ids = runs(1, 70, 30)()
    wanted, _ = exact(**given, scale=1, softcap=9.0, segment_ids=ids)
    q, k, v = heads_first(given, device)
    row = ids[0].numpy()
    for segments in (row, (row, row[None]), SimpleNamespace(q=row, kv=row)):
        rest = None, segments, given["sinks"].numpy()[None]
        got = splash(q, k[:, 0], v[:, 0], *rest, is_mqa=True, attn_logits_soft_cap=9.0)
        assert_close(to_torch([got]), [wanted.transpose(1, 2)], 1e-3)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dropout_rate": 0.1}, NotImplementedError),
        ({"mask_value": -10.0}, NotImplementedError),
        ({"k_sharding": "heads"}, NotImplementedError),
        ({"sinks": np.zeros((3, 2))}, NotImplementedError),
        ({"mask": splash.FullMask((8, 8)), "is_causal": True}, ValueError),
        ({"mask": splash.CausalMask((8, 9))}, ValueError),
        ({"mask": "causal"}, TypeError),
    ],
)
def test_splash_attention_names_what_it_lacks(options, error):
    x = jnp.zeros((3, 2, 8, 64))
    with pytest.raises(error, match=f"^{next(iter(options))}: "):
        splash(x, x, x, **options)
