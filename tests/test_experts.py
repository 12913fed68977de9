"""What the general suites leave out, of the experts' operators."""

from functools import cache, partial

import jax
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import grouped, moe
from cases.record import assert_close, assert_same_bits, moved, transposed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from harness import Call, variants
from test_jax import split, to_torch

RECORD = moe.MOE
SCALED = [grouped.GROUPED_GEMM_SCALED, moe.MOE_SCALED]
each_variant = pytest.mark.parametrize("variant", variants(RECORD))
each_scaled = pytest.mark.parametrize("record", SCALED, ids=lambda record: record.name)


def function_of(frontend, record):
    return getattr(frontend, record.name.removesuffix("_scaled"))


def test_empty_experts_and_unused_rows_get_exact_zeros(device):
    arguments = grouped.grouped_inputs(grouped.UNEVEN, 3300, 16, 24, activation="sigmoid")
    arguments = moved(arguments, device)
    leaves = [arguments[name].requires_grad_() for name in ("x", "weight", "bias")]
    out = mg.grouped_gemm(**arguments)
    used = sum(grouped.UNEVEN)
    upstream = torch.ones_like(out)
    upstream[used:] = torch.nan
    grad_x, *per_expert = torch.autograd.grad(out, leaves, upstream)
    assert not out[used:].any()
    assert not grad_x[used:].any()
    for gradient in per_expert:
        assert gradient.isfinite().all()
        assert gradient.flatten(1).any(1).tolist() == [size > 0 for size in grouped.UNEVEN]


@each_variant
@pytest.mark.parametrize("sources", [None, 700])
@pytest.mark.parametrize("transpose_weight", [False, True])
def test_nan_in_one_group_reaches_no_other(variant, sources, transpose_weight):
    sizes = (70, 3, 129, 64, 1, 200, 17)
    options = {"sources": sources, "transpose_weight": transpose_weight}
    arguments = grouped.grouped_backward_inputs(sizes, 500, 136, 264, **options)
    if sources:
        arguments |= {
            "x": normal((sources, 136), BF16, 0),
            "row_indices": torch.randperm(sources)[:500],
        }
    clean = Call(grouped.GROUPED_GEMM_BACKWARD, variant, arguments).run()
    [rows] = (grouped.group_of_each_row(torch.tensor(sizes), 500) % 2).nonzero(as_tuple=True)
    arguments["grad_out"][rows] = torch.nan
    arguments["x"][arguments["row_indices"][rows] if sources else rows] = torch.nan
    _, *per_expert = Call(grouped.GROUPED_GEMM_BACKWARD, variant, arguments).run()
    assert all(gradient[1::2].isnan().all() for gradient in per_expert)
    assert_same_bits([x[::2] for x in per_expert], [x[::2] for x in clean[1:]])


@pytest.mark.parametrize("variant", variants(RECORD)[:-1])
@pytest.mark.parametrize(
    ("record", "make"),
    [
        (moe.MOE, moe.moe_inputs),
        (moe.MOE_SCALED, moe.moe_scaled_inputs),
        (moe.MOE_BACKWARD, moe.moe_backward_inputs),
    ],
)
def test_a_graph_replays_with_another_routing(variant, record, make):
    even, skewed = (make((300, 4), 9, 144, 128, choices=ids) for ids in (None, (7, 7, 7, 2, -1)))
    call = Call(record, variant, even)
    graph = call.capture()
    for name, value in skewed.items():
        if torch.is_tensor(value):
            call.arguments[name].copy_(value)
    assert_same_bits(call.run(graph.replay), Call(record, variant, skewed).run())


def few_slots_calls():
    """Rows of several rounds and of less than a step, and last blocks that are partly empty."""
    plain, scaled = (
        partial(make, slots=(5, 3), count=32) for make in (moe.moe_inputs, moe.moe_scaled_inputs)
    )
    formats = {
        "int4": ("int4", 32, FP16, True),
        "int4_by_channel": ("int4", None, FP32),
        "mxfp4": ("mxfp4",),
        "nvfp4": ("nvfp4",),
        "int8": ("int8", 96, torch.uint8),
        "fp8": ("fp8", None, BF16),
    }
    calls = {
        "short": (2, partial(plain, d=40, i=24, choices=(0, 31, -1))),
        "long": (2, partial(plain, d=2312, i=776, dtype=FP16, index_dtype=torch.int64)),
        "32_slots": (2, partial(plain, slots=(32,), d=72, i=136, **moe.GPT_OSS)),
        "one_slot_each": (2, partial(plain, slots=(19, 1), count=3)),
        "popular_experts": (2, partial(plain, slots=(21, 4), d=136, choices=(0, 7, 7, 7, -1))),
        "1024_slots": (2, partial(plain, slots=(128, 8), count=300, d=520, i=40)),
        "float8_shared": (5, partial(scaled, slots=(30, 3), count=9, d=1040, shared=1)),
        "limited": (2, partial(plain, activation="situ", gate_limit=0.5, biases=(FP32, FP16))),
        "float8": (5, partial(scaled, d=4368, i=256)),
        "float8_exponents": (5, partial(scaled, exponents=True)),
        "float8_by_channel": (5, partial(scaled, i=144, per=lambda e, n: (e, n), **moe.GPT_OSS)),
        "float8_by_tensor": (5, partial(scaled, i=64, per=lambda e, n: ())),
    }
    for name, kind in formats.items():
        packed = dict.fromkeys(("gate_up", "down"), kind)
        for dtype, options in ((BF16, moe.GPT_OSS), (FP16, {})):
            make = partial(plain, d=1056, i=288, dtype=dtype, packed=packed, **options)
            calls[f"{name}-{str(dtype)[6:]}"] = (3, make)
    return [pytest.param(*call, id=name) for name, call in calls.items()]


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize(("roundings", "make"), few_slots_calls())
def test_a_few_tokens(roundings, make):
    arguments = make()
    reference = moe.moe_scaled_reference if "down_scale" in arguments else moe.moe_reference
    out, again = (mg.moe(**moved(arguments, "cuda")) for _ in range(2))
    assert_close([out], reference(**arguments)[:1], roundings * TOLERANCES[out.dtype])
    assert_same_bits([out], [again])


def test_among_a_few_tokens_a_missing_expert_spoils_only_its_own(device):
    arguments = moe.moe_inputs((4, 3), 32, choices=(0, 2, 31))
    clean = mg.moe(**moved(arguments, device))
    arguments["expert_ids"][2, 1] = 32
    out = mg.moe(**moved(arguments, device))
    assert out[2].isnan().all()
    assert_same_bits([out[[0, 1, 3]]], [clean[[0, 1, 3]]])


HOPPER_TILINGS = ("128x256", "128x256:2x1x1", "128x128:2x1x1", "64x256", "64x128", "64x64")
HOPPER_CALLS = {
    "plain": (grouped.GROUPED_GEMM, partial(grouped.grouped_inputs, bias=None)),
    "turned": (grouped.GROUPED_GEMM, partial(grouped.grouped_inputs, transpose_weight=True)),
    "gated": (grouped.GROUPED_GEMM, partial(grouped.grouped_inputs, **grouped.GATED)),
    "outer": (grouped.GROUPED_OUTER, grouped.outer_inputs),
    "scaled": (
        grouped.GROUPED_GEMM_SCALED,
        partial(grouped.grouped_scaled_inputs, transpose_weight=True, **grouped.GATED),
    ),
}


@cache
def hopper_case(kind, sources):
    record, make = HOPPER_CALLS[kind]
    arguments = make((0, *grouped.AROUND_TILES), 3200, 400, 768, sources=sources)
    return record, arguments, record.reference(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", HOPPER_TILINGS)
@pytest.mark.parametrize("sources", [None, 700])
@pytest.mark.parametrize("kind", HOPPER_CALLS)
def test_each_hopper_tiling(kind, sources, tiling):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    record, arguments, expected = hopper_case(kind, sources)
    arguments = arguments | {"tiling": tiling}
    absent = ("64x256", "64x64") if kind == "gated" else ("64x256",)
    if "x256" not in tiling if kind == "scaled" else tiling in absent:
        public = mg.grouped_outer if kind == "outer" else mg.grouped_gemm
        with pytest.raises(NotImplementedError, match="sm90"):
            public(**moved(arguments, "cuda"), implementation="sm90")
    else:
        assert_close(Call(record, "sm90", arguments).run(), expected, TOLERANCES[BF16])


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("tiling", ["160x256", "160x256:2x1x1"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": FP16, "sources": 70, "transpose_weight": True},
        {"sources": 70, **grouped.GATED},
        {"dtype": FP16, "transpose_weight": True, **grouped.GATED},
    ],
)
def test_the_fitted_tile_takes_each_height(options, tiling):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    sizes = (0, 1, 16, *range(17, 360, 31), 700)
    arguments = grouped.grouped_inputs(sizes, sum(sizes) + 5, 328, 400, bias=None, **options)
    outputs = Call(grouped.GROUPED_GEMM, "sm90", arguments | {"tiling": tiling}).run()
    assert_close(
        outputs, grouped.GROUPED_GEMM.reference(**arguments), TOLERANCES[arguments["x"].dtype]
    )
    biased = moved(arguments | {"bias": arguments["x"].new_zeros(len(sizes), 400)}, "cuda")
    with pytest.raises(NotImplementedError, match="no bias"):
        mg.grouped_gemm(**biased, tiling=tiling, implementation="sm90")


def test_the_cpu_takes_no_tiling():
    with pytest.raises(NotImplementedError, match="takes no tiling"):
        mg.grouped_gemm(**grouped.grouped_inputs(), tiling="128x256")


@pytest.mark.parametrize("variant", variants(RECORD)[:-1])
def test_offsets_pass_32_bits(variant):
    """Rows, and experts' matrices, that lie a gigabyte apart."""
    arguments = moved(moe.moe_backward_inputs((6, 3), 6, 64, 64), "cuda")
    names = ("x", "gate_up", "down")
    memory = torch.empty(6, 2**29, dtype=BF16, device="cuda")
    far = {
        name: memory[:, 2**14 * i :][:, : arguments[name][0].numel()]
        .view(arguments[name].shape)
        .copy_(arguments[name])
        for i, name in enumerate(names)
    }

    def results(given):
        leaves = [given[name].detach().requires_grad_() for name in names]
        out = mg.moe(*leaves, arguments["expert_ids"], arguments["weights"], implementation=variant)
        return out, *torch.autograd.grad(out, leaves, arguments["grad_out"])

    assert_same_bits(results(far), results(arguments))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": (5, -3)}, "group_sizes: expected entry 1 from 0 to 19, .* got -3"),
        ({"sizes": (20, 0, 5)}, "group_sizes: expected entry 2 from 0 to 4, .* 24 rows, got 5"),
        ({"sources": 11, "choices": (11,)}, "row_indices: expected entry 0 below 11, got 11"),
    ],
)
def test_checking_names_bad_sizes_and_indices(options, message, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    mg.grouped_gemm(**grouped.grouped_inputs((20, 0, 4), sources=11))
    with pytest.raises(ValueError, match=message):
        mg.grouped_gemm(**grouped.grouped_inputs(**options))


def test_checking_names_an_expert_that_is_not_there(monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    mg.moe(**moe.moe_inputs())
    with pytest.raises(ValueError, match="expert_ids: expected entry 0 below 6, got 6"):
        mg.moe(**moe.moe_inputs(choices=(6,)))


@pytest.mark.parametrize("name", moe.MOE_INPUTS)
def test_one_gradient_alone_has_the_same_bits(name, device):
    def gradient(*wanted):
        arguments = moved(moe.moe_inputs(), device)
        for each in wanted:
            arguments[each].requires_grad_()
        return torch.autograd.grad(mg.moe(**arguments).sum(), arguments[name])

    assert_same_bits(gradient(name), gradient(*moe.MOE_INPUTS))


def test_leading_axes_need_not_merge():
    def results(change):
        arguments = moe.moe_inputs((2, 5, 4))
        arguments |= {name: change(arguments[name]) for name in ("x", "expert_ids", "weights")}
        out = mg.moe(**arguments | {"x": arguments["x"].requires_grad_()})
        upstream = change(normal(out.shape, out.dtype, 5))
        return out, *torch.autograd.grad(out, arguments["x"], upstream)

    assert_same_bits(results(transposed(0, 1)), results(torch.clone))


def test_training_keeps_only_the_pre_activation():
    arguments = moe.moe_inputs()
    inputs = {x.requires_grad_(x.is_floating_point()).data_ptr() for x in arguments.values()}
    out = mg.moe(**arguments)
    kept = out.grad_fn.saved_tensors
    assert [x.shape for x in kept if x.data_ptr() not in inputs] == [(13 * 3, 2 * 24)]


@each_scaled
def test_float8_gives_the_same_from_both_front_ends(record, device):
    sample = record.samples[0]
    arguments = sample.make() | {"activation": "relu"}  # XLA would flush a GELU's denormal tail.
    out = function_of(mg, record)(**moved(arguments, device))
    assert_close([out], record.reference(**arguments), sample.tolerance)
    arrays, options = split(arguments, device)
    in_jax = jax.jit(partial(function_of(merganser.jax, record), **options))(**arrays)
    assert_same_bits(to_torch([in_jax]), [out.cpu().float()])


@each_scaled
def test_float8_compiles_and_is_left_alone_by_autocast(record):
    function, arguments = function_of(mg, record), record.samples[0].make()
    compiled = torch.compile(lambda given: function(**given), fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", FP16):
        out = compiled(arguments)
    assert_same_bits([out], [function(**arguments)])


@pytest.mark.parametrize(
    ("record", "mistake"),
    [pytest.param(r, each, id=f"{r.name}-{each.name}") for r in SCALED for each in r.mistakes],
)
def test_float8_names_the_mistake(record, mistake):
    with pytest.raises(ValueError, match=rf"^\[{record.name}\] {mistake.message}"):
        function_of(mg, record)(**mistake.make())


@each_scaled
def test_float8_needs_both_scales_and_has_no_gradient(record):
    function, arguments = function_of(mg, record), record.samples[0].make()
    name = next(name for name in arguments if name.endswith("_scale"))
    with pytest.raises(TypeError, match=f"{name}: expected Tensor"):
        function(**arguments | {name: None})
    arguments[name].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        function(**arguments).float().sum().backward()


def test_the_float8_layer_is_its_parts(device):
    given = moved(moe.moe_scaled_inputs((70, 3), i=256), device)
    token_of_row, row_of_slot, sizes = mg.sort_by_expert(given["expert_ids"], len(given["down"]))

    def product(rows, name, **options):
        values, scales = mg.quantize_fp8(rows, granularity="group")
        options |= {"x_scale": scales, "weight_scale": given[f"{name}_scale"]}
        return mg.grouped_gemm(values, given[name], sizes, transpose_weight=True, **options)

    hidden = product(given["x"], "gate_up", row_indices=token_of_row, **grouped.GATED)
    out = mg.combine_rows(product(hidden, "down"), row_of_slot, given["weights"])
    assert_same_bits([mg.moe(**given)], [out])


def assert_matches_block(block, shared, device, **routing):
    """The block runs in float32, and so do ours but for a GPU's products, which need 16 bits."""
    torch.manual_seed(0)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    x, upstream = (normal((2, 25, 32), FP32, seed).to(device) for seed in (0, 1))
    leaves = x.requires_grad_(), *block.to(device).parameters()
    dtype, tolerance = (FP32, 2e-6) if device == "cpu" else (FP16, 4 * TOLERANCES[FP16])

    def results(out):
        return out, *torch.autograd.grad(out, leaves, upstream)

    weights, ids = mg.route(x @ block.gate.weight.T, block.gate.top_k, **moved(routing, device))
    operands = x, block.experts.gate_up_proj, block.experts.down_proj
    ours = mg.moe(*(each.to(dtype) for each in operands), ids, weights)
    assert_close(results(ours + shared(x)), results(block(x)), tolerance)


def test_matches_the_block_of_deepseek_v3(device):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as model

    config = model.DeepseekV3Config(hidden_size=32, moe_intermediate_size=16)
    block = model.DeepseekV3MoE(config)
    block.gate.e_score_correction_bias.copy_(normal((256,), FP32, 2) / 8)
    assert_matches_block(
        block,
        block.shared_experts,
        device,
        scoring="sigmoid",
        bias=block.gate.e_score_correction_bias,
        groups=config.n_group,
        top_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )


def test_matches_the_block_of_qwen3_next(device):
    from transformers.models.qwen3_next import modeling_qwen3_next as model

    config = model.Qwen3NextConfig(hidden_size=32, moe_intermediate_size=16)
    block = model.Qwen3NextSparseMoeBlock(config)
    assert_matches_block(
        block, lambda x: block.shared_expert_gate(x).sigmoid() * block.shared_expert(x), device
    )
