"""On Hopper a kernel starts before the one ahead of it ends, and must still see all its writes."""

import pytest
import torch

import merganser.torch as mg
from cases import gemm, paged
from cases.record import assert_same_bits
from harness import need_hardware

SIZE = 256


def normal(*shape, dtype=torch.bfloat16):
    generator = torch.Generator("cuda").manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cuda").to(dtype)


def attend(x, lengths, **options):
    tables = paged.inputs(lengths, heads=4, key_heads=1, size=SIZE, unused=0.0)
    tables = {name: tensor.cuda() for name, tensor in tables.items() if name != "q"}
    tables["page_table"] = paged.widened(tables["page_table"])
    return lambda: mg.paged_attention(x()[:8].view(2, 1, 4, SIZE), **tables, **options)


def attend_to_latents(x):
    cache, table = normal(40, 64, 512), torch.arange(40, device="cuda").view(2, 20)
    lengths = torch.tensor([1200, 70], device="cuda")
    return lambda: mg.mla_attention(x()[:16].view(2, 1, 4, 512), cache, table, lengths, scale=0.1)


def append(x):
    caches, slots = normal(2, 2, 16, 1, SIZE), torch.arange(4, device="cuda")

    def run():
        mg.append_to_cache(*x()[:8].view(2, 4, 1, SIZE), *caches, slot_mapping=slots)
        return caches.clone()

    return run


def step(x):
    pools = normal(1, 3, 512), normal(1, 2, 128, 128, dtype=torch.float32)
    weights = {"conv_weight": normal(512, 4), "norm_weight": normal(128), "l2norm": True}
    gates = -normal(1, 1, 2).abs(), normal(1, 1, 2).sigmoid(), normal(1, 1, 2, 128)

    def run():
        own = [pool.clone() for pool in pools]
        return mg.gated_delta_rule_decode_step(x()[:2].view(1, 1, 512), *gates, *own, **weights)

    return run


def calling(function, *shapes, dtype=torch.bfloat16):
    """function(x, ...), with constants of those shapes."""

    def make(x):
        constants = [normal(*shape, dtype=dtype) for shape in shapes]
        return lambda: function(x(), *constants)

    return make


def linear_int4(x):
    weight = mg.quantize_weight(normal(64, SIZE), "int4")
    return lambda: mg.linear(x()[:1], weight)


FOLLOWERS = {
    "linear_rows": calling(lambda x, w: mg.linear(x[:3], w), (64, SIZE)),
    "linear_weight": calling(lambda x, rows: mg.linear(rows, x), (3, SIZE)),
    "linear_bias": calling(lambda x, rows, w: mg.linear(rows, w, x[0]), (3, 64), (SIZE, 64)),
    "linear_int4": linear_int4,
    "norm_rows": calling(mg.layer_norm),
    "norm_weight": calling(lambda x, rows: mg.rms_norm(rows, x[0]), (2, SIZE)),
    "norm_quantized": calling(lambda x: mg.rms_norm(x, quantize="group")[1]),
    "gate": calling(lambda x: mg.gated_activation(x, x)),
    "route": calling(lambda x: mg.route(x, 4)[0]),
    "rotary": calling(
        lambda x, cos, sin: mg.rotary_embedding_qk(*x[:8].view(2, 4, 2, 128), cos, sin)[0],
        *[(4, 64)] * 2,
    ),
    "hyper_read": calling(
        lambda x, *parameters: mg.hyper_connection_read(x.view(-1, 4, SIZE)[:2], *parameters)[0],
        *((24, 4 * SIZE), (3,), (24,)),
        dtype=torch.float32,
    ),
    "hyper_write": calling(
        lambda x, post, mix: mg.hyper_connection_write(x[:4], x[4], post, mix),
        *((4,), (4, 4)),
        dtype=torch.float32,
    ),
    "attention_residual": calling(lambda x: mg.attention_residual(x.view(-1, 4, SIZE), x[0])),
    "append": append,
    "step": step,
    "paged_short": lambda x: attend(x, (300, 70)),
    "paged_long": lambda x: attend(x, (9000, 70)),
    "paged_invariant": lambda x: attend(x, (3000, 70), batch_invariant=True),
    "mla": attend_to_latents,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FOLLOWERS)
def test_an_operand_that_the_kernel_before_writes_last(name):
    """One block makes x from a long sum, and allows the next launch as it starts."""
    need_hardware(gemm.GEMM, "sm90")
    a, b = normal(64, 1 << 16), normal(SIZE, 1 << 16) / 256
    x = torch.empty(64, SIZE, dtype=a.dtype, device="cuda")

    def produce():
        x.fill_(torch.nan)
        mg.gemm(a, b, transpose_b=True, tiling="64x256:1x1x1", out=x)
        return x

    chained = FOLLOWERS[name](produce)
    apart = FOLLOWERS[name](lambda: (produce(), torch.cuda.synchronize())[0])
    expected = apart()
    assert expected.isfinite().all()
    assert_same_bits([chained()], [expected])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chained()
    graph.replay()
    assert_same_bits([replayed], [expected])
