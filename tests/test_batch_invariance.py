"""A row has the same bits in any batch: with batch_invariant, or in small operators unasked."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import numpy as np
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import as_tuple, gemm, moe
from cases.direct import device_of
from cases.record import assert_close, assert_same_bits, misaligned, transposed
from harness import need_hardware
from in_jax import split
from merganser import Tuning
from merganser.tuning import Entry

ROWS = 2100
BATCHES = (1, 7, 64, 300)
EXPERTS = 16


class Source:
    """Seeded operands. On a GPU, K is so long that few rows would split it, and the experts are so
    wide that all the rows take another kind of tile than a few."""

    def __init__(self, device):
        self.device = device
        self.generator = torch.Generator().manual_seed(0)
        self.n, self.k, self.hidden = (32, 256, 128) if device == "cpu" else (512, 4096, 1024)

    def rows(self, *shape, dtype=torch.bfloat16):
        return torch.randn(ROWS, *shape, generator=self.generator).to(self.device, dtype)

    def weight(self, *shape, format=None, dtype=torch.bfloat16):
        values = torch.randn(shape, generator=self.generator) * shape[-1] ** -0.5
        values = values.to(self.device, dtype)
        return mg.quantize_weight(values, format) if format else values

    def ids(self, k):
        best = self.rows(EXPERTS, dtype=torch.float32).topk(k).indices
        return best.int()


@dataclass(frozen=True)
class Layer:
    function: object
    rows: dict
    """The arguments that have an entry for each row."""
    shared: dict = field(default_factory=dict)
    leaves: tuple[str, ...] = ()
    """Those of the rows that have a gradient."""

    def run(self, chosen, **options):
        """The results for those rows, and then the gradients. Each result is its own gradient."""
        rows = {name: x[chosen.to(x.device)] for name, x in self.rows.items()}
        results = as_tuple(self.function(**rows, **self.shared, **options))
        if not self.leaves:
            return results
        leaves = [rows[name].requires_grad_() for name in self.leaves]
        out = self.function(**rows, **self.shared, **options)
        return *results, out.detach(), *torch.autograd.grad(out, leaves, out.detach())


def assert_invariant(layer, **options):
    """Gives the results for all the rows."""
    whole = layer.run(torch.arange(ROWS), **options)
    generator = torch.Generator().manual_seed(1)
    for count in BATCHES:
        chosen = torch.randperm(ROWS, generator=generator)[:count]
        assert_same_bits(layer.run(chosen, **options), [x[chosen.to(x.device)] for x in whole])
    return whole


def general(s, odd=0, dtype=torch.bfloat16):
    rows = {"a": s.rows(s.k + odd, dtype=dtype), "c": s.rows(s.n), "row_scale": s.rows()}
    shared = {"b": s.weight(s.k + odd, s.n, dtype=dtype), "bias": s.weight(s.n), "alpha": 0.3}
    return Layer(mg.gemm, rows, shared | {"out_dtype": torch.float32}, ("a",))


def linear(s, format=None, wide=False, **options):
    """The gradient of a wide one has the long sum."""
    n, k = (s.k, s.n) if wide else (s.n, s.k)
    shared = {"weight": s.weight(n, k, format=format), "bias": s.weight(n), "activation": "gelu"}
    return Layer(mg.linear, {"x": s.rows(k)}, shared | options, ("x",))


def gated(s, format=None, **options):
    shared = {"weight": s.weight(2 * s.n, s.k, format=format), "gate_limit": 1.0}
    return Layer(mg.gated_linear, {"x": s.rows(s.k)}, shared | options, ("x",))


def mlp(s, format=None):
    up, down = (s.weight(*x, format=format) for x in ((2 * s.hidden, s.k), (s.k, s.hidden)))
    return Layer(mg.mlp, {"x": s.rows(s.k)}, {"up": up, "down": down, "layout": "concat"}, ("x",))


def scaled(s, of_a, of_b):
    def multiply(x, **options):
        a, a_scale = mg.quantize_fp8(x, granularity=of_a)
        return mg.scaled_gemm(a, b, a_scale, b_scale, transpose_b=True, **options)

    b, b_scale = mg.quantize_fp8(s.weight(s.n, s.k), granularity=of_b)
    return Layer(multiply, {"x": s.rows(s.k)}, {"out_dtype": torch.float32})


def grouped(s, format=None, float8=False, **options):
    def multiply(x, ids, **options):
        sizes, order = ids.flatten().bincount(minlength=EXPERTS), ids.flatten().argsort()
        if float8:
            x, options["x_scale"] = mg.quantize_fp8(x, granularity="group")
        return mg.grouped_gemm(x, group_sizes=sizes, row_indices=order, **options)[order.argsort()]

    n = s.n if s.device == "cpu" else 3072
    shared = {"weight": s.weight(EXPERTS, n, 256, format=format), "transpose_weight": True}
    if float8:
        values, scales = mg.quantize_fp8(shared["weight"], granularity="block")
        shared |= {"weight": values, "weight_scale": scales}
    rows = {"x": s.rows(256), "ids": s.ids(1)}
    return Layer(multiply, rows, shared | options, () if float8 else ("x",))


def experts(s, format=None, float8=False, extras=False, **options):
    width = max(s.hidden // 2, 128)
    shared = {
        "gate_up": s.weight(EXPERTS, 2 * width, s.hidden, format=format),
        "down": s.weight(EXPERTS, s.hidden, width, format=format),
    }
    k = 2 if s.device == "cpu" else 4
    rows = {"x": s.rows(s.hidden), "expert_ids": s.ids(k), "weights": s.rows(k).float()}
    for name in ("gate_up", "down") if float8 else ():
        shared[name], shared[f"{name}_scale"] = mg.quantize_fp8(shared[name], granularity="block")
    if extras:
        rows |= {"shared_weights": s.rows(1), "expert_ids": rows["expert_ids"] - 1}  # Some drop.
        shared["gate_up_bias"] = s.weight(EXPERTS, 2 * width)
        shared["down_bias"] = s.weight(EXPERTS, s.hidden)
    return Layer(mg.moe, rows, shared | options, () if float8 else ("x", "weights"))


DENSE = {
    "gemm": general,
    "gemm_float16": partial(general, dtype=torch.float16),
    "linear": linear,
    "linear_wide": partial(linear, wide=True),
    "gated": gated,
    "gated_interleaved": partial(gated, layout="interleaved"),
    "mlp": mlp,
    "scaled_rows": partial(scaled, of_a="row", of_b="row"),
    "scaled_blocks": partial(scaled, of_a="group", of_b="block"),
}
ON_GROUPED_KERNELS = {
    **{f"linear_{x}": partial(linear, format=x) for x in ("int4", "mxfp4", "nvfp4", "int8", "fp8")},
    "linear_wide_int4": partial(linear, format="int4", wide=True),
    "linear_w4a8": partial(linear, format="int4", precision="fp8"),
    "gated_mxfp4": partial(gated, format="mxfp4"),
    "mlp_int4": partial(mlp, format="int4"),
    "grouped": grouped,
    "grouped_gated": partial(grouped, activation="silu", gate_layout="concat"),
    "grouped_float8": partial(grouped, float8=True),
    "grouped_nvfp4": partial(grouped, format="nvfp4"),
    "grouped_w4a8": partial(grouped, format="int4", precision="fp8"),
    "moe": experts,
    "moe_float8": partial(experts, float8=True),
    "moe_w4a8": partial(experts, format="int4", precision="fp8"),
    "moe_gpt_oss": partial(
        experts, format="mxfp4", extras=True, activation="swiglu_oai", gate_layout="interleaved"
    ),
}
LAYERS = DENSE | ON_GROUPED_KERNELS


@pytest.mark.parametrize(
    ("record", "name", "variant"),
    [
        pytest.param(
            moe.MOE if name.startswith("moe") else gemm.GEMM,
            name,
            variant,
            id=f"{name}-{variant}",
            marks=[] if variant == "cpu" else [pytest.mark.gpu],
        )
        for name in LAYERS
        for variant in ("cpu", "sm80", "sm90", *(["sm120"] if name in DENSE else []))
    ],
)
def test_a_row_and_its_gradient_have_the_same_bits_in_any_batch(record, name, variant):
    need_hardware(record, variant)
    layer = LAYERS[name](Source(device_of(variant)))
    whole = assert_invariant(layer, implementation=variant, batch_invariant=True)
    if layer.leaves:
        assert_same_bits(whole[:1], whole[1:2])  # in training too
    if variant != "cpu":  # which has no other path
        assert_close(whole, layer.run(torch.arange(ROWS), implementation=variant), 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemm", "scaled_blocks", "linear_int4", "linear_w4a8", "moe"])
def test_without_the_option_these_sizes_give_other_bits(name):
    need_hardware(gemm.GEMM, "sm90")
    with pytest.raises(AssertionError, match="bits of two runs differ"):
        assert_invariant(LAYERS[name](Source("cuda")))


def test_float32_and_rows_that_one_alone_would_align(device):
    """The weight has a gradient too, whose product shares the variant."""
    layer = general(Source(device), 3, torch.float32 if device == "cpu" else torch.bfloat16)
    layer.shared["b"].requires_grad_()
    assert_invariant(layer, batch_invariant=True)


@pytest.mark.parametrize("change", [misaligned, transposed(0, 1)], ids=["misaligned", "transposed"])
@pytest.mark.parametrize("name", ["linear", "linear_int4", "mlp", "moe"])
def test_the_layout_of_rows_and_their_gradient_changes_nothing(name, change, device):
    layer = LAYERS[name](Source(device))

    def run(lay_out):
        rows = {key: x[:67] for key, x in layer.rows.items()}
        x = lay_out(rows.pop("x")).requires_grad_()
        out = layer.function(x, **rows, **layer.shared, batch_invariant=True)
        return out.detach(), torch.autograd.grad(out, x, lay_out(out.detach()))[0].contiguous()

    assert_same_bits(run(change), run(torch.clone))


def test_leading_axes_and_a_transposed_a_change_nothing(device):
    source = Source(device)
    a, b = source.rows(source.k)[:60], source.weight(source.k, source.n)
    multiply = partial(mg.gemm, out_dtype=torch.float32, batch_invariant=True)
    expected = [multiply(a, b)]
    assert_same_bits([multiply(a.T.contiguous(), b, transpose_a=True)], expected)
    assert_same_bits([multiply(a.view(20, 3, -1), b.repeat(20, 1, 1)).view(60, -1)], expected)


@pytest.mark.gpu
def test_tilings_that_split_alike_agree_and_tuning_is_ignored():
    need_hardware(gemm.GEMM, "sm90")
    layer = replace(general(Source("cuda")), leaves=())
    run = partial(layer.run, torch.arange(300), batch_invariant=True)
    assert_same_bits(run(tiling="64x32:1x1x4"), run(tiling="128x256:1x1x4"))
    untuned = run()
    with Tuning([Entry(torch.cuda.get_device_name(), "gemm", "any", {"tiling": "64x32:1x1x4"})]):
        assert_same_bits(run(), untuned)


def in_jax(name, device):
    layer = LAYERS[name](Source("cpu"))
    rows, _ = split(layer.rows, device)
    weights, options = split(layer.shared, device)
    function = getattr(merganser.jax, layer.function.__name__)
    return partial(function, **weights, **options, batch_invariant=True), rows


@pytest.mark.parametrize("name", ["gated", "linear_int4", "moe"])
def test_in_jax(name, device):
    function, rows = in_jax(name, device)

    @jax.jit
    def step(x, **rest):
        out, pull_back = jax.vjp(lambda x: function(x, **rest), x)
        return out, *pull_back(out)

    among, alone = (step(**{n: x[part] for n, x in rows.items()}) for part in np.s_[:300, 5:6])
    for many, one in zip(among, alone, strict=True):
        assert np.array_equal(many[5:6], one)


@pytest.mark.parametrize("name", ["mlp", "linear_int4", "moe"])
def test_the_lowering_to_xla_refuses(name):
    function, rows = in_jax(name, "cpu")
    with pytest.raises(NotImplementedError, match="batch_invariant: XLA's own sums cannot"):
        function(**rows, implementation="xla")


def long_rows(function, s):
    """Few rows of up to 4096 are summed in another order on a GPU."""
    return Layer(function, {"x": s.rows(72 if s.device == "cpu" else 7168, dtype=torch.float32)})


def rotary(s):
    tables = {"cos": s.rows(32).float().cos(), "sin": s.rows(32).float().sin()}
    rows = {"x": s.rows(4, 64), "positions": torch.arange(ROWS, device=s.device)}
    return Layer(mg.rotary_embedding, rows, tables)


@pytest.mark.parametrize("columns", [128, 2048])
@pytest.mark.parametrize(
    ("function", "options"),
    [(mg.rms_norm, {}), (mg.layer_norm, {}), (mg.rms_norm, {"quantize": "row"})],
    ids=["rms_norm", "layer_norm", "quantized"],
)
def test_norms(function, options, columns, device):
    source = Source(device)
    rows, shared = {"x": source.rows(columns).float()}, {"weight": source.weight(columns)}
    layer = Layer(function, rows, shared | options, () if options else ("x",))
    assert_invariant(layer, batch_invariant=True)


@pytest.mark.gpu
def test_a_norm_refuses_rows_whose_addresses_would_matter():
    need_hardware(gemm.GEMM, "sm80")
    with pytest.raises(NotImplementedError, match="a multiple of 8 elements, aligned to 16 bytes"):
        mg.rms_norm(Source("cuda").rows(100), batch_invariant=True)


SMALL = {
    "softmax": partial(long_rows, mg.softmax),
    "top_k": partial(long_rows, partial(mg.top_k, k=64, softmax=True)),
    "route": lambda s: Layer(mg.route, {"logits": s.rows(256)}, {"k": 8}),
    "gate": lambda s: Layer(mg.gated_activation, {"gate": s.rows(s.n), "up": s.rows(s.n)}),
    **{
        f"quantize_{x}": partial(long_rows, partial(mg.quantize_fp8, granularity=x))
        for x in ("row", "group")
    },
    "rotary": rotary,
}


@pytest.mark.parametrize("name", SMALL)
def test_small_operators_need_no_option(name, device):
    assert_invariant(SMALL[name](Source(device)))
