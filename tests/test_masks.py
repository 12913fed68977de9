"""merganser.masks and compile_mask, against the same masks written out element by element."""

import copy
import gc
import operator
import pickle
import tracemalloc
from functools import partial, reduce

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import merganser.jax
import merganser.torch as mg
from cases.attention import RECORD, blocky, coin, exact, inputs, local_or_chunked  # noqa: F401
from cases.record import assert_close, assert_same_bits, moved
from harness import Guarded
from merganser import _native, masks
from merganser.masks import _blocks, _shapes
from merganser.ops.attention import COMPILE_MASK
from merganser.torch._frontend import FRONTEND


def written_out(compiled, queries, keys):
    """[B, H, Tq, Tk] booleans, once the format has been checked and its two sides agree."""
    lists, entries, bitmaps = (np.asarray(x) for x in compiled)
    bits = np.unpackbits(bitmaps.view(np.uint8), axis=-1, bitorder="little").astype(bool)
    blocks = [-(-length // 128) for length in (queries, keys)]
    sides = []
    for side, own in enumerate(np.split(lists, blocks[:1], axis=2)):
        order, counts = own[..., 2].ravel(), own[..., 1].ravel()
        assert sorted(order) == list(range(len(order)))
        assert (np.diff(counts[order]) <= 0).all()
        seen = np.zeros((*own.shape[:3], 128, blocks[1 - side], 128), bool)
        for row in np.ndindex(own.shape[:3]):
            mine = entries[own[row][0] :][: own[row][1]]
            assert (np.diff(mine[:, 0]) > 0).all()
            for block, bitmap in mine:
                seen[row][:, block] = bitmap < 0 or bits[bitmap, side]
                assert seen[row][:, block].any()
                assert bitmap < 0 or not bits[bitmap, side].all()
        sides.append(seen.reshape(*own.shape[:2], blocks[side] * 128, blocks[1 - side] * 128))
    assert (sides[0] == sides[1].swapaxes(2, 3)).all()
    return sides[0][..., :queries, :keys]


def expressions(queries, keys):
    """Pairs of a mask and its booleans."""
    i, j = np.arange(keys - queries, keys)[:, None], np.arange(keys)
    reach = st.none() | st.sampled_from([0, 1, 127, 128, 129, 300, 2**70])

    offsets = st.sampled_from([0, 0, -200, -1, 3, 128])

    def local(left, right, offset):
        before, after = (999 if x is None else min(x, 999) for x in (left, right))
        own = i + offset
        return masks.Local(left, right, offset=offset), (own - before <= j) & (j <= own + after)

    def chunked(size, offset):
        return masks.Chunked(size, offset=offset), (i + offset) // size == j // size

    def dense(planes, block, broadcast, density):
        rows = 1 if broadcast else -(-queries // block)
        booleans = coin(*planes, rows, -(-keys // block), heads=density).numpy()
        spread = booleans.repeat(block, -1)[..., :keys]
        return masks.Dense(booleans, block), spread.repeat(1 if broadcast else block, -2)[
            ..., :queries, :
        ]

    def per_head(*heads):
        every = [np.broadcast_to(x, (3, 2, queries, keys))[:, n] for n, (_, x) in enumerate(heads)]
        return masks.PerHead([mask for mask, _ in heads]), np.stack(every, 1)

    leaves = (
        st.builds(local, reach, reach, offsets)
        | st.builds(chunked, st.sampled_from([1, 50, 128, 200, 256]), offsets)
        | st.builds(
            dense,
            st.sampled_from([(), (2,), (3, 1)]),
            st.sampled_from([1, 48, 128, 256]),
            st.booleans(),
            st.sampled_from([0, 0.5, 1]),
        )
    )
    return st.recursive(
        leaves,
        lambda parts: (
            st.builds(lambda a, b: (a[0] & b[0], a[1] & b[1]), parts, parts)
            | st.builds(lambda a, b: (a[0] | b[0], a[1] | b[1]), parts, parts)
            | st.builds(per_head, parts, parts)
        ),
        max_leaves=5,
    )


LENGTHS = st.sampled_from([385, 256, 129, 128, 127, 1, 0])


@settings(max_examples=200, deadline=None, derandomize=True)
@given(LENGTHS, LENGTHS, st.data())
def test_any_expression_compiles_to_its_booleans(queries, keys, data):
    mask, booleans = data.draw(expressions(queries, keys))
    assert (written_out(mask.compile(queries, keys), queries, keys) == booleans).all()


def test_a_million_tokens_compile_to_little():
    lists, entries, bitmaps = (masks.Causal() & (masks.Local(1024) | masks.Chunked(512))).compile(
        2**20, 2**20
    )
    assert len(bitmaps) == 2
    assert (lists[0, 0, 8:8192, 1] == 9).all()
    assert lists.nbytes + entries.nbytes < 2 << 20


@pytest.mark.parametrize(
    "make",
    [
        lambda j: masks.Causal() & (masks.Local(1024) | masks.Dense(j[None] < 4)),
        lambda j: masks.Local(64, 64) | masks.Dense(j[None] < 4) | masks.Dense(j[:, None] < 4),
        lambda j: masks.Dense(j[None] // 128 % 2 == 0) & masks.Causal() & masks.Local(1024),
        lambda j: masks.Local(128) | masks.Local(128, offset=-len(j) // 2),
        lambda j: masks.Dense(np.eye(-(-len(j) // 1000), dtype=bool), block=1000),
    ],
    ids=["first_keys", "global_tokens", "strided", "two_bands", "layout"],
)
def test_only_blocks_that_may_be_kept_are_looked_at(make, monkeypatch):
    tokens, looked_at, blocks = 2**17, [], _blocks.Runs.blocks
    monkeypatch.setattr(
        _blocks.Runs, "blocks", lambda runs, n: looked_at.append(runs.size()) or blocks(runs, n)
    )
    _, entries, _ = make(np.arange(tokens)).compile(tokens, tokens)
    assert len(entries) / 2 <= sum(looked_at) <= len(entries) < 32 * tokens // 128


def test_a_mask_compiles_in_pieces(monkeypatch):
    monkeypatch.setattr(_blocks, "_ROWS_AT_ONCE", 2)
    monkeypatch.setattr(_blocks, "_BLOCKS_AT_ONCE", 3)
    booleans, keys = blocky(700, 900).numpy(), np.arange(900) % 300 < 50
    mask = masks.Causal(offset=-7) & (masks.Dense(booleans) | masks.Dense(keys[None]))
    wanted = np.tri(700, 900, 193, dtype=bool) & (booleans | keys)
    assert (written_out(mask.compile(700, 900), 700, 900) == wanted).all()


def test_compiling_holds_little_beside_its_result():
    tracemalloc.start()
    _, entries, _ = _blocks.compiled.__wrapped__(masks.Causal(offset=-1).description, 2**18, 2**18)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * entries.nbytes


def test_a_long_chain_of_masks_compiles():
    mask = reduce(operator.or_, (masks.Local(0, offset=-2 * n) for n in range(1100)))
    i, j = np.ogrid[:100, :100]
    assert (written_out(mask.compile(100, 100), 100, 100) == (j <= i) & ((i - j) % 2 == 0)).all()


def test_too_many_distinct_blocks_are_refused(monkeypatch):
    monkeypatch.setattr(_shapes, "_MOST_PATTERNS", 4)
    with pytest.raises(ValueError, match="expected at most 4 distinct partial blocks"):
        masks.Dense(coin(256, 256, seed=12)).compile(256, 256)


@pytest.mark.parametrize(("left", "offset"), [(None, -1), (50, -30), (None, -500)])
def test_a_band_that_ends_early_needs_no_blocks(left, offset, monkeypatch, device):
    monkeypatch.setattr(FRONTEND, "block_mask", None)
    ids = torch.arange(140).expand(2, 140) // 100
    options = {"segment_ids": ids, "window": (60, 3), "bias": coin(140, 140).float()}
    arguments, (i, j) = inputs(140, **options), np.ogrid[:140, :140]
    seen = torch.tensor((j <= i + offset) & (j >= i + offset - (left or 999)))
    k = arguments["k"].requires_grad_()
    out = mg.attention(
        **moved(arguments, device) | {"k": k.to(device)}, mask=masks.Local(left, offset=offset)
    )
    wanted = exact(**arguments, mask=seen)[0]
    gradients = [torch.autograd.grad(x.sum(), k)[0] for x in (out, wanted)]
    assert_close([out, gradients[0]], [wanted, gradients[1]], 0.01)


def test_equal_masks_and_equal_heads_share_what_is_compiled():
    make = partial(local_or_chunked, 5, 300)
    assert make() == make() != masks.Causal()
    assert make().compile(700, 700) is make().compile(700, 700)
    per_head = masks.PerHead([make()] * 8).compile(700, 700)
    assert per_head.entries.shape == make().compile(700, 700).entries.shape


def test_a_dense_mask_keeps_its_own_copy_and_survives_pickling():
    booleans = coin(130, 130, seed=11).numpy()
    wanted, mask = booleans.copy(), masks.Dense(booleans) | masks.Dense(booleans)
    booleans[:] = False
    stored = pickle.dumps(copy.deepcopy(mask))
    del mask
    gc.collect()
    assert (written_out(pickle.loads(stored).compile(130, 130), 130, 130) == wanted).all()


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: masks.Local(-1), ValueError, r"\[Local\] left: expected at least 0"),
        (lambda: masks.Local(1.5), TypeError, r"\[Local\] left: expected int"),
        (lambda: masks.Chunked(0), ValueError, r"\[Chunked\] size: expected at least 1"),
        (lambda: masks.Causal(offset=2**70), ValueError, "offset: expected at most"),
        (lambda: masks.Dense(np.ones((4, 4))), ValueError, "expected dtype bool"),
        (lambda: masks.Causal().compile(2**40, 1), ValueError, "at most 536870912 queries"),
        (lambda: masks.Causal().compile(2**29, 2**29), ValueError, "blocks that are not empty"),
        (lambda: masks.PerHead([]), TypeError, "expected one or more masks"),
        (lambda: masks.Causal() & coin(4, 4).numpy().tolist(), TypeError, "unsupported operand"),
        (
            lambda: (masks.PerHead([masks.Causal()] * 2) | masks.Dense(coin(3, 4, 4))).compile(
                4, 4
            ),
            ValueError,
            "the same batches and heads",
        ),
    ],
)
def test_names_the_mistake(make, error, message):
    with pytest.raises(error, match=message):
        make()


def compile_booleans(booleans, queries, keys, device):
    """On the library itself, with guard bands around every output and the workspace."""
    mask = moved({"mask": booleans}, device)["mask"]
    arguments = {"mask": mask, "queries": queries, "keys": keys, "implementation": None}
    shapes = COMPILE_MASK.outputs(arguments)
    buffers = {name: Guarded(x.shape, torch.int32, device) for name, x in shapes.items()}
    values = COMPILE_MASK.values(arguments, {name: x.tensor for name, x in buffers.items()})
    workspace = Guarded((_native.workspace_size("compile_mask", *values),), torch.uint8, device)
    _native.run("compile_mask", workspace.tensor, *values)
    assert all(buffer.intact() for buffer in (*buffers.values(), workspace))
    return [buffer.tensor.cpu() for buffer in buffers.values()]


def test_booleans_may_come_as_float8_as_in_programs_that_were_exported_so(device):
    booleans = blocky(1, 2, 200, 300)
    as_float8 = compile_booleans(booleans.view(torch.float8_e4m3fn), 200, 300, device)
    assert all(map(torch.equal, as_float8, compile_booleans(booleans, 200, 300, device)))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("make", "queries", "keys"),
    [
        (lambda: blocky(2, 3, 520, 650), 520, 650),
        (lambda: blocky(1, 1, 385, 127).mT, 127, 385),
        (lambda: blocky(1, 40, 1, 4500), 130, 4500),
        (lambda: blocky(2, 1, 4500, 1), 4500, 256),
        (lambda: torch.ones(1, 1, 1, 1, dtype=torch.bool), 129, 300),
        (lambda: coin(1, 1, 1, 200).expand(1, 2, 300, 200), 300, 200),
        (lambda: coin(1, 1, 0, 9), 0, 9),
        (lambda: coin(1, 1, 1, 1), 9, 0),
        (lambda: coin(0, 1, 9, 9), 9, 9),
    ],
    ids=["planes", "transposed", "keys", "queries", "one", "expanded", "0x9", "9x0", "no_batch"],
)
def test_booleans_compile_on_their_device(make, queries, keys, device):
    booleans = make()
    compiled = compile_booleans(booleans, queries, keys, device)
    assert (written_out(compiled, queries, keys) == booleans.numpy()).all()
    assert_same_bits(compiled, compile_booleans(booleans, queries, keys, "cpu"))


def test_tensors_made_in_inference_or_under_a_transform_serve_later_training():
    arguments = inputs(140, mask=partial(local_or_chunked, 1, 77))
    q = arguments.pop("q")
    with torch.inference_mode():
        mg.attention(q, **arguments)
    torch.func.grad(lambda x: mg.attention(x, **arguments).float().sum())(q[:, 1:])
    for x in (q.clone().requires_grad_(), q[:, 1:].clone().requires_grad_()):
        wanted = torch.autograd.grad(exact(x, **arguments)[0].sum(), x)
        assert_close(torch.autograd.grad(mg.attention(x, **arguments).sum(), x), wanted, 0.01)


@pytest.mark.parametrize("inside", [False, True])
def test_compiles_into_one_graph_that_follows_the_mask_and_the_length(inside, device):
    def function(q, k, v, mask, size):
        mask = masks.Causal() & (masks.Local(9) | masks.Chunked(size)) if inside else mask
        return mg.attention(q, k, v, mask=mask)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for length, size in [(140, 50), (140, 60), (270, 60)]:
        arguments = inputs(length, mask=local_or_chunked(9, size))
        q, k, v, _, mask = moved(arguments, device).values()
        assert_close([compiled(q, k, v, mask, size)], exact(**arguments)[:1], 5e-3)


def test_booleans_compile_into_one_graph(device):
    torch.compiler.reset()
    function = torch.compile(
        lambda q, k, v, ids: mg.attention(q, k, v, mask=ids[:, None] >= ids),
        fullgraph=True,
        dynamic=True,
        backend="inductor" if device == "cuda" else "aot_eager",  # C++ takes half a minute
    )
    for length in (140, 270):
        arguments, ids = inputs(length), torch.arange(length) // 9
        q, k, v, _ = moved(arguments, device).values()
        wanted = exact(**arguments, mask=ids[:, None] >= ids)[:1]
        assert_close([function(q, k, v, ids.to(device))], wanted, 5e-3)


@pytest.mark.gpu
def test_a_graph_keeps_its_mask_object_and_rereads_its_booleans():
    arguments = moved(inputs(300), "cuda")
    mask, booleans = local_or_chunked(3, 171), blocky(300, 300).cuda()

    def both():
        return [mg.attention(**arguments, mask=each) for each in (mask, booleans)]

    both()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = both()
    for size in range(1, 2 + _blocks.CACHED_MASKS):
        mg.attention(**arguments, mask=masks.Chunked(size))
    booleans.logical_not_()
    graph.replay()
    assert_same_bits(outputs, both())


def test_jax_takes_a_mask_eagerly_and_as_a_static_argument(device):
    arguments = inputs(140, dtype=torch.float16, mask=local_or_chunked(9, 50))
    arrays = [jax.device_put(arguments[name].numpy(), jax.devices(device)[0]) for name in "qkv"]
    jitted = jax.jit(merganser.jax.attention, static_argnames="mask")
    for function in (jitted, merganser.jax.attention, merganser.jax.attention):
        out = torch.tensor(np.asarray(function(*arrays, mask=arguments["mask"])))
        assert_close([out], exact(**arguments)[:1], 1e-3)
