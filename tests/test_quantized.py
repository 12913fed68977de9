"""Quantised weights: exact decoding, and the public functions of both front ends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import merganser.jax as mj
import merganser.torch as mg
from cases import moe, quantized
from cases.fp8 import E4M3
from cases.layers import layer_inputs, mlp_inputs, mlp_reference
from cases.packed import FORMATS, UINT8, VALUES, as_stored, dequantized, packed, random_weight
from cases.quantized import KINDS, bytes_of, checkpoint_of
from cases.record import assert_close, assert_same_bits, gradients_of, moved
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from either_way import implementations, run
from harness import variants
from in_jax import split, to_torch
from merganser import QuantizedWeight
from merganser.jax._xla import quantized as lowering

RECORD = quantized.QUANTIZED_GEMM
each_format = pytest.mark.parametrize("format", FORMATS)
each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
each_implementation = pytest.mark.parametrize("implementation", implementations(RECORD))
each_converter = pytest.mark.parametrize(
    "implementation", ["xla", *variants(quantized.PACK_WEIGHT)]
)


def every_code(format):
    """A checkpoint whose rows each have every code, in every place of a packed word. Between them
    they have every scale of one byte, or for int4 every zero point."""
    codes = (torch.arange(256) + torch.arange(256)[:, None]) % len(VALUES[format])
    codes = codes.masked_fill(VALUES[format][codes].isnan(), 0).byte()
    each = torch.arange(256).byte()[:, None].expand(256, 16 if format == "nvfp4" else 8)
    given = {"codes": as_stored(codes, format), "scales": each, "format": format}
    if format == "int4":
        return given | {"scales": 2.0 ** (each % 5 - 2.0), "zeros": each % 128}
    return given | ({"scales": each.view(E4M3)} if format == "nvfp4" else {})


def is_normal_in(dtype, x):
    return (x == 0) | ((x.to(dtype).double() == x) & (x.abs() >= torch.finfo(dtype).tiny))


def assert_same_values(got, wanted):
    torch.testing.assert_close(got.double(), wanted.double(), rtol=0, atol=0, equal_nan=True)


@each_format
@each_converter
def test_every_code_dequantizes_exactly(format, implementation):
    weight = packed(**every_code(format))
    for dtype in (BF16, FP16, FP32):
        name = str(dtype).removeprefix("torch.")
        [got] = run("dequantize_weight", implementation, {"packed": weight, "dtype": name})
        wanted = dequantized(weight).float()
        if implementation == "xla":  # It flushes subnormals, which the first row's scale is.
            got, wanted = got[1:], wanted[1:].masked_fill(wanted[1:].abs() < 2**-126, 0)
        assert_same_values(got, wanted.to(dtype))


@each_format
@each_dtype
@each_implementation
def test_every_code_multiplies_exactly(format, dtype, implementation):
    """In the rows that the dtype holds. Another could meet a zero of x with an infinity."""
    weight = packed(**every_code(format))
    [got] = run("linear", implementation, {"x": torch.eye(256, dtype=dtype), "weight": weight})
    wanted = dequantized(weight)
    rows = is_normal_in(dtype, wanted).all(1)
    rows[0] &= implementation != "xla"  # It flushes the least of uint8's scales.
    assert rows.sum() >= (230 if dtype == BF16 or format in ("int4", "nvfp4") else 12)
    assert_same_values(got.T[rows], wanted[rows])


@pytest.mark.gpu
@each_format
@each_dtype
def test_every_code_multiplies_exactly_by_a_few_rows(format, dtype):
    weight, identity = packed(**every_code(format)), torch.eye(256, dtype=dtype, device="cuda")
    got = torch.cat([mg.linear(rows, weight.to("cuda")) for rows in identity.split(7)]).cpu()
    wanted = dequantized(weight)
    rows = is_normal_in(dtype, wanted).all(1)
    assert_same_values(got.T[rows], wanted[rows])


@each_implementation
def test_every_code_multiplies_exactly_in_float8(implementation):
    """With every zero point that a checkpoint can have."""
    zeros = (torch.arange(256)[:, None] + torch.arange(2)).remainder(17).byte()
    weight = packed(every_code("int4")["codes"], 2.0 ** (zeros % 5 - 2.0), "int4", zeros)
    arguments = {"x": 448 * torch.eye(256, dtype=FP16), "weight": weight, "precision": "fp8"}
    [got] = run("linear", implementation, arguments)
    assert_same_values(got.T, 448 * dequantized(weight))


@each_format
@each_dtype
@each_implementation
def test_a_nan_scale_reaches_its_row_and_no_other(format, dtype, implementation):
    given = quantized.random_checkpoint((48, 128), format, 32, FP32)
    nan = {UINT8: 255, E4M3: 0x7F, FP32: -1}[given["scales"].dtype]
    given["scales"].view(torch.int32 if nan == -1 else UINT8)[5, 2] = nan
    given["codes"].view(UINT8)[5] = 0x88 if format == "int4" else 0
    arguments = {"x": normal((3, 128), dtype, 0), "weight": packed(**given)}
    [out] = run("linear", implementation, arguments)
    assert torch.equal(out.isnan(), (torch.arange(48) == 5).expand(3, 48))


@each_implementation
def test_a_nan_code_and_a_zero_point_out_of_range_give_nan(implementation):
    of_fp8, of_int4 = checkpoint_of("fp8_g128", 16), checkpoint_of("int4_g32_zeros", 16)
    of_fp8["codes"].view(UINT8)[[3, 9], 77] = torch.tensor([0x7F, 0xFF]).byte()
    of_int4["zeros"][[3, 9], 2] = torch.tensor([128, 255]).byte()
    device = "cpu" if implementation in ("cpu", "xla") else "cuda"
    for given in (of_fp8, of_int4):
        weight = mg.pack_weight(**moved(given, device))
        x = normal((1, weight.shape[1]), BF16, 0)
        [out] = run("linear", implementation, {"x": x, "weight": weight})
        assert out[0].isnan().nonzero().flatten().tolist() == [3, 9]


def converted(name, implementation, arguments):
    """The result of a function that gives a QuantizedWeight, with tensors on the CPU."""
    if implementation != "xla":
        given = moved(arguments, "cpu" if implementation == "cpu" else "cuda")
        return getattr(mg, name)(**given, implementation=implementation).to("cpu")
    arrays, options = split(arguments, "cpu")
    weight = jax.jit(partial(getattr(mj, name), **options, implementation="xla"))(**arrays)
    return jax.tree.map(
        lambda x: (
            torch.from_numpy(np.array(x).reshape(-1).view("uint8"))
            .view(getattr(torch, x.dtype.name))
            .view(x.shape)
        ),
        weight,
    )


@pytest.mark.parametrize("kind", ["int4_by_row", "mxfp4", "nvfp4_k48", "int8_g96", "fp8_by_row"])
@each_converter
def test_packs_and_rounds_as_stated(kind, implementation):
    checkpoint, given = checkpoint_of(kind, 2, 9), quantized.quantize_inputs(kind, 2, 9)
    rounded = quantized.rounded(**given)
    given["group_size"] = KINDS[kind][0] // given.pop("groups")
    for name, arguments, stated in (
        ("pack_weight", checkpoint, checkpoint),
        ("quantize_weight", given, rounded),
    ):
        got, wanted = converted(name, implementation, arguments), packed(**stated)
        assert (got.shape, got.format) == ((2, 9, KINDS[kind][0]), wanted.format)
        assert got.nbytes == sum(map(len, bytes_of(wanted._arrays())))
        assert_same_bits(bytes_of(got._arrays()), bytes_of(wanted._arrays()))


@each_format
@each_converter
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_makes_its_scale_nan(format, implementation, bad):
    weight = normal((2, 3, 64), BF16, 0)
    weight[1, 2, 40] = bad
    arguments = {"weight": weight, "format": format, "group_size": 16 if format == "nvfp4" else 32}
    wanted = torch.zeros(weight.shape, dtype=torch.bool)
    wanted[1 if format == "nvfp4" else (1, 2, slice(32, None))] = True
    got = dequantized(converted("quantize_weight", implementation, arguments))
    assert torch.equal(got.isnan(), wanted)


@pytest.mark.parametrize(
    ("format", "columns", "groups"),
    [("int4", 256, 2), ("int4", 576, 9), ("int4", 40, 1), ("nvfp4", 48, 3), ("fp8", 256, 1)],
)
def test_the_default_group_size(format, columns, groups):
    assert len(mg.quantize_weight(torch.ones(2, columns), format)._scales) == groups


def function_of(frontend, arguments):
    """The public one that takes a sample of the product."""
    if "group_sizes" in arguments:
        return frontend.grouped_gemm
    if "gate_layout" not in arguments:
        return frontend.linear
    return lambda gate_layout, **rest: frontend.gated_linear(**rest, layout=gate_layout)


@pytest.mark.parametrize(
    ("record", "mistake"),
    [
        pytest.param(record, each, id=f"{record.name}-{each.name}")
        for record in (quantized.PACK_WEIGHT, RECORD)
        for each in record.mistakes
    ],
)
def test_names_the_mistake(record, mistake):
    arguments = mistake.make()
    arrays, options = split(arguments, "cpu")
    for frontend, given in ((mg, arguments), (mj, arrays | options)):
        function = function_of(frontend, given) if record is RECORD else frontend.pack_weight
        with pytest.raises(ValueError, match=rf"^\[{record.name}\] {mistake.message}"):
            function(**given)


@pytest.mark.parametrize("name", ["linear", "gated_linear", "mlp", "moe"])
def test_float8_precision_needs_packed_weights(name):
    inputs = {"mlp": mlp_inputs, "moe": moe.moe_inputs}.get(name, layer_inputs)
    with pytest.raises(ValueError, match=rf"\[{name}\] .*expected .*int4"):
        getattr(mg, name)(**inputs(), precision="fp8")


def test_names_other_mistakes():
    x, weight, sizes = torch.ones(2, 96), random_weight((1, 8, 96), "mxfp4"), torch.tensor([2])
    for call, message in (
        (partial(mg.quantize_weight, x, "int4", group_size=64), "a divisor of K = 96 for int4"),
        (partial(mg.quantize_weight, x, "int4", group_size=48), "32, 64, 128 or K for int4"),
        (partial(mg.quantize_weight, x, "nvfp4", group_size=32), "size of 16 for nvfp4"),
        (partial(mg.quantize_weight, x[:, :48], "mxfp4"), "size of 32 for mxfp4"),
        (partial(mg.quantize_weight, x[:, :5], "int4"), "an even K for int4"),
        (partial(mg.quantize_weight, x[0], "int8"), r"weight: expected shape \[..., N, K\]"),
        (partial(mg.grouped_gemm, x, weight, sizes, x_scale=x), "takes no x_scale"),
        (partial(mg.mlp, x, weight, weight, gate_limit=7), "none without a layout"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="packed: expected QuantizedWeight, got Tensor"):
        mg.dequantize_weight(x)


def sample_named(name):
    [sample] = (each for each in RECORD.samples if each.name == name)
    return sample.make()


def packed_mlp(**kinds):
    arguments = mlp_inputs(n=48, layout="concat", activation="swiglu_oai")
    return arguments | {n: random_weight(arguments[n].shape, *kind) for n, kind in kinds.items()}


def as_gated_linear(arguments):
    return {"layout" if name == "gate_layout" else name: x for name, x in arguments.items()}


# A weight that is rounded would take some gates across a limit, so that of "limited" is exact.
CALLS = {
    "linear": ("linear", partial(sample_named, "default")),
    "vector": ("linear", partial(sample_named, "vector")),
    "gated_linear": ("gated_linear", lambda: as_gated_linear(sample_named("limited"))),
    "grouped_gemm": ("grouped_gemm", partial(sample_named, "gathered_gated")),
    "to_float32": ("grouped_gemm", partial(sample_named, "to_float32")),
    "float8": ("linear", partial(sample_named, "float8")),
    "mlp": ("mlp", partial(packed_mlp, up=("nvfp4",), down=("int8",))),
    "mlp_up": ("mlp", partial(packed_mlp, up=("mxfp4",))),
    "mlp_down": ("mlp", partial(packed_mlp, down=("int4", 32))),
    "moe": ("moe", partial(moe.moe_inputs, d=64, i=32, packed=moe.MXFP4, **moe.GPT_OSS)),
}


def floating(arguments):
    return [name for name, x in arguments.items() if torch.is_tensor(x) and x.is_floating_point()]


def reference(name, arguments):
    if name in ("mlp", "moe"):
        plain = {key: dequantized(x) for key, x in arguments.items()}
        return (mlp_reference if name == "mlp" else moe.moe_reference)(**plain)[0]
    renamed = {"gate_layout" if key == "layout" else key: x for key, x in arguments.items()}
    return quantized.product_reference(**renamed)[0]


def assert_right(name, arguments, got, upstream):
    leaves = {key: arguments[key].double().requires_grad_() for key in floating(arguments)}
    out = reference(name, arguments | leaves)
    wanted = [out, *gradients_of([out], list(leaves.values()), [upstream])]
    assert_close(got, wanted, 3 * TOLERANCES[BF16])


@pytest.mark.parametrize("call", CALLS)
@each_implementation
def test_results_and_gradients_match_float64(call, implementation, monkeypatch):
    monkeypatch.setattr(lowering, "_BLOCK_ELEMENTS", 0)
    monkeypatch.setattr(lowering, "_LEAST_BLOCK_ROWS", 20)
    name, arguments = CALLS[call][0], CALLS[call][1]()
    upstream = normal(reference(name, arguments).shape, BF16, 9)
    got = run(name, implementation, arguments, floating(arguments), upstream)
    assert_right(name, arguments, got, upstream)


@each_implementation
def test_bad_sizes_and_indices_give_nan(implementation):
    arguments = quantized.product_inputs("nvfp4_k48", (24,), sizes=(7, 0, 12, 1), sources=11)
    arguments["row_indices"][3] = 11
    [out] = run("grouped_gemm", implementation, arguments)
    assert torch.equal(out.isnan(), (torch.arange(24) == 3)[:, None].expand_as(out))
    arguments["group_sizes"][1] = -1
    out, grad_bias = run("grouped_gemm", implementation, arguments, ["bias"])
    assert out.isnan().all()
    assert grad_bias.isnan().all()


@pytest.mark.parametrize(
    ("record", "name"),
    [
        *((RECORD, name) for name in ("no_rows", "no_columns", "no_depth", "no_groups")),
        *(
            (moe.MOE_SCALED, name)
            for name in ("exponents", "per_channel", "per_expert", "per_tensor")
        ),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_xla_takes_empty_products_and_each_kind_of_float8_scale(record, name):
    [sample] = (each for each in record.samples if each.name == name)
    arguments = sample.make()
    public = function_of(mg, arguments).__name__ if record is RECORD else "moe"
    assert_close(run(public, "xla", arguments), record.reference(**arguments)[:1], sample.tolerance)


@pytest.mark.parametrize("call", ["linear", "grouped_gemm", "mlp_down", "moe"])
def test_passes_through_compile_and_jit(call, device):
    name, arguments = CALLS[call][0], CALLS[call][1]()
    names, given = floating(arguments), moved(arguments, device)
    leaves = [given[key].requires_grad_() for key in names]

    def step(function):
        out = function(given)
        return [out.detach(), *torch.autograd.grad(out.sum(), leaves)]

    def eager(given):
        return getattr(mg, name)(**given)

    torch.compiler.reset()
    wanted = step(eager)
    compiled = torch.compile(eager, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(step(compiled), wanted)

    @jax.jit
    def in_jax(arrays):
        forward = partial(getattr(mj, name), **options)
        out, pull_back = jax.vjp(lambda x: forward(**arrays | x), {n: arrays[n] for n in names})
        [gradients] = pull_back(jnp.ones_like(out))
        return out, *(gradients[key] for key in names)

    arrays, options = split(arguments, device)
    assert_close(to_torch(in_jax(arrays)), wanted, 1e-6)


def test_is_made_and_returned_by_compiled_code(device):
    def make(weight):
        made = mg.quantize_weight(weight, "nvfp4")
        return made, mg.dequantize_weight(made, FP32)

    weight = normal((8, 48), BF16, 0).to(device)
    torch.compiler.reset()
    made, values = torch.compile(make, fullgraph=True, backend="aot_eager")(weight)
    assert isinstance(made, QuantizedWeight)
    assert_same_bits(
        [values, mg.dequantize_weight(made.to("cpu"), FP32).to(device)], [make(weight)[1]] * 2
    )
    assert made.to("meta").shape == (8, 48)


def test_a_parameter_is_frozen_and_x_is_not_kept():
    weight = mg.quantize_weight(torch.nn.Parameter(normal((8, 64), FP32, 0)), "int4")
    x = normal((3, 64), FP32, 1).requires_grad_()
    with torch.autocast("cpu", BF16):
        out = mg.linear(x, weight)
    assert out.dtype == BF16
    assert [each.shape for each in out.grad_fn.saved_tensors] == [(8, 32), (1, 8)]
    out.sum().backward()
    assert_close([x.grad], [dequantized(weight).sum(0).expand(3, 64)], TOLERANCES[BF16])


def test_jax_refuses_its_gradient_and_maps_scans_and_exports_it():
    stack = random_weight((3, 32, 32), "nvfp4")
    arrays, _ = split({"x": normal((2, 4, 32), FP32, 0), "stack": stack}, "cpu")
    x, layers = arrays["x"], arrays["stack"].to(jax.devices("cpu")[0])
    first, exact = jax.tree.map(lambda each: each[0], layers), dequantized(stack)
    with pytest.raises(NotImplementedError, match="scales: it has no gradient"):
        jax.grad(lambda weight: mj.linear(x, weight).sum(), allow_int=True)(first)

    [rows] = to_torch([x])
    assert_close(
        to_torch([jax.vmap(mj.linear, (0, None))(x, first)]), [rows.double() @ exact[0].T], 1e-6
    )
    by_layer = rows.double() @ exact[:, None].mT
    assert_close(to_torch([jax.vmap(mj.linear, (None, 0))(x, layers)]), [by_layer], 1e-6)
    scanned = jax.jit(lambda x, layers: jax.lax.map(partial(mj.linear, x), layers))
    ours = [jax.export.DisabledSafetyCheck.custom_call("merganser")]
    exported = jax.export.export(scanned, platforms=["cpu"], disabled_checks=ours)(x, layers)
    loaded = jax.export.deserialize(exported.serialize())
    assert_close(to_torch([loaded.call(x, layers)]), [by_layer], 1e-6)
    for_tpu = jax.export.export(
        jax.jit(jax.grad(lambda x: scanned(x, layers).sum())), platforms=["tpu"]
    )
    assert "@merganser(" not in for_tpu(x).mlir_module()


def test_xla_holds_no_whole_weight():
    rows, columns = 8192, 4096
    weight = jax.eval_shape(
        partial(mj.quantize_weight, format="int4"),
        jax.ShapeDtypeStruct((rows, columns), "bfloat16"),
    )
    step = jax.grad(lambda x, weight: (mj.linear(x, weight, implementation="xla") ** 2).sum())
    compiled = jax.jit(step).lower(jnp.ones((4, columns), "float32"), weight).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * rows * columns


@pytest.mark.parametrize("weights", ["bfloat16", "mxfp4"])
def test_matches_the_block_of_gpt_oss(weights, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss import modeling_gpt_oss as model

    config = model.GptOssConfig(hidden_size=96, intermediate_size=160, num_local_experts=8)
    block = model.GptOssMLP(config)
    experts, matrices = block.experts, {}
    for seed, parameter in enumerate(block.parameters()):
        parameter.data = normal(parameter.shape, BF16, seed).float() / 2  # The limit is reached.
    for name in ("gate_up", "down"):
        parameter = getattr(experts, f"{name}_proj")
        matrices[name] = parameter.detach().mT.to(device, BF16)
        if weights == "mxfp4":
            codes, scales, _ = quantized.random_checkpoint(parameter.mT.shape, "mxfp4").values()
            scales += 2
            blocks = codes.unflatten(-1, (-1, 16))
            parameter.data = convert_moe_packed_tensors(blocks, scales).float().cpu()
            matrices[name] = mg.pack_weight(codes.to(device), scales.to(device), format="mxfp4")
    x = normal((1, 25, 96), BF16, 9).float().requires_grad_()
    leaves = x, experts.gate_up_proj_bias, experts.down_proj_bias, block.router.weight
    upstream = normal(x.shape, BF16, 10).float()

    def results(out):
        return out, *torch.autograd.grad(out, leaves, upstream)

    logits = torch.nn.functional.linear(x, block.router.weight, block.router.bias)
    scores, ids = mg.route(logits.to(device), block.router.top_k)
    ours = mg.moe(
        x.to(device, BF16),
        **matrices,
        expert_ids=ids,
        weights=scores,
        activation="swiglu_oai",
        gate_up_bias=experts.gate_up_proj_bias.to(device),
        down_bias=experts.down_proj_bias.to(device),
        gate_layout="interleaved",
    )
    assert_close(results(ours.float().cpu()), results(block(x)[0]), 3 * TOLERANCES[BF16])
