"""The operators between a model's large ones: against the models, each other, and bad indices."""

from functools import partial

import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import append, gate, qk_rotary, rotary, select, streams
from cases.record import assert_close, assert_same_bits, moved
from cases.rowwise import BF16, FP16, FP32, normal
from either_way import implementations, run
from harness import Call, variants
from in_jax import split, to_torch


@pytest.fixture(scope="module")
def deepseek():
    return pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")


def test_hyper_connections_match_deepseek_v4(deepseek):
    module = deepseek.DeepseekV4HyperConnection(deepseek.DeepseekV4Config(hidden_size=40))
    given = streams.read_inputs()
    module.load_state_dict({"fn": given["weight"], "scale": given["scale"], "base": given["bias"]})
    hidden, upstream = given["streams"].requires_grad_(), normal((2, 6, 4, 40), FP32, 5)

    def results(out):
        return out, *torch.autograd.grad(out, [hidden, *module.parameters()], upstream)

    post, mix, x = module(hidden)
    theirs = post.unsqueeze(-1) * x.tanh().unsqueeze(-2) + mix.mT @ hidden
    x, post, mix = mg.hyper_connection_read(hidden, module.fn, module.scale, module.base)
    ours = mg.hyper_connection_write(hidden, x.tanh(), post, mix)
    assert_close(results(ours), results(theirs), 1e-5)


@pytest.mark.parametrize("variant", variants(streams.READ))
def test_coefficients_keep_float32s_digits_beside_bfloat16_streams(variant):
    given = streams.read_inputs((70,), 1024, BF16)
    _, *coefficients = Call(streams.READ, variant, given).run()
    assert_close(coefficients, streams.read_reference(**given)[1:], 1e-5)


@pytest.mark.parametrize("by_table", [False, True])
def test_routing_matches_deepseek_v4(deepseek, by_table):
    config = deepseek.DeepseekV4Config(hidden_size=32, vocab_size=20)
    router = (deepseek.DeepseekV4HashRouter if by_table else deepseek.DeepseekV4TopKRouter)(config)
    router.weight.data = normal(router.weight.shape, FP32, 0) / 4
    hidden, ids = normal((50, 32), FP32, 1).requires_grad_(), torch.arange(50) % 20
    if by_table:
        router.tid2eid.random_(12, generator=torch.Generator().manual_seed(0))  # with repeats
        options = {"table": router.tid2eid, "token_ids": ids}
    else:
        options = {"bias": router.e_score_correction_bias.copy_(router.weight.data[:, 0])}
    upstream = normal((50, len(router.weight)), FP32, 2)

    def results(weights, experts):
        by_expert = torch.zeros_like(upstream).scatter_add(-1, experts.long(), weights)
        return by_expert, *torch.autograd.grad(by_expert, (hidden, router.weight), upstream)

    options |= {"scoring": "sqrt_softplus", "scale": config.routed_scaling_factor}
    ours = mg.route(hidden @ router.weight.T, router.top_k, **options)
    assert_close(results(*ours), results(*router(hidden, *[ids][:by_table])[1:]), 2e-6)


def test_rotation_matches_deepseek_v4(deepseek):
    given = rotary.inputs((2, 5, 3, 48), FP32, rotated=16, rows=30)
    x, cos, sin, positions = given.values()
    theirs = deepseek.apply_rotary_pos_emb(x, cos[positions], sin[positions], unsqueeze_dim=2)
    assert_close([mg.rotary_embedding(**given, interleaved=True, offset=32)], [theirs], 1e-6)


def test_q_and_k_match_qwen3_next():
    model = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    given = qk_rotary.qk_inputs(dtype=FP32, rotated=16)
    norms = {name: model.Qwen3NextRMSNorm(32) for name in "qk"}
    for name, norm in norms.items():
        norm.weight.data = given[f"{name}_weight"]
    tables = (given[name][given["positions"]].tile(2) for name in ("cos", "sin"))
    normalized = (norm(given[name]) for name, norm in norms.items())
    theirs = model.apply_rotary_pos_emb(*normalized, *tables, unsqueeze_dim=2)
    assert_close(mg.rotary_embedding_qk(**given, weight_offset=1.0), theirs, 1e-6)


def test_positions_give_the_bits_of_their_rows_under_any_leading_axes(device):
    x, cos, sin, positions = moved(rotary.inputs((6, 5, 3, 32), rows=30), device).values()
    x, positions = x.unflatten(0, (2, 3)), positions[:3]
    out = mg.rotary_embedding(x, cos, sin, positions=positions)
    assert_same_bits([mg.rotary_embedding(x, cos[positions], sin[positions])], [out])
    own = positions[2]
    assert_same_bits([mg.rotary_embedding(x[1, 2], cos[own], sin[own])], [out[1, 2]])
    with pytest.raises(
        ValueError, match=r"positions: expected leading axes .* \[2, 3\], got \[6\]"
    ):
        mg.rotary_embedding(x, cos, sin, positions=positions.tile(2, 1))


@pytest.mark.parametrize("implementation", implementations(rotary.RECORDS[0]))
def test_a_bad_position_spoils_only_what_it_would_turn(implementation):
    given = rotary.inputs((1, 4, 2, 32), rotated=16, rows=9)
    given["positions"][0, 1:3] = torch.tensor([-1, 9])
    [out] = run("rotary_embedding", implementation, given)
    spoilt = torch.zeros_like(out, dtype=torch.bool)
    spoilt[0, 1:3, :, :16] = True
    assert torch.equal(out.isnan(), spoilt)


@pytest.mark.parametrize("implementation", implementations(select.RECORDS[2]))
def test_a_bad_entry_of_a_table_spoils_only_its_token(implementation):
    table, ids = torch.tensor([[0, 1], [2, 8], [-1, 3]]), torch.tensor([0, 1, 2, 3, -1])
    given = {"logits": torch.zeros(5, 8), "k": 2, "table": table, "token_ids": ids}
    weights, experts = run("route", implementation, given | {"renormalize": False})
    assert experts.tolist() == [[0, 1], [2, 8], [8, 3], [8, 8], [8, 8]]
    assert_close([weights[0]], [torch.full((2,), 1 / 8)], 1e-6)
    assert weights[1:].isnan().all()


@pytest.mark.parametrize("implementation", implementations(select.RECORDS[2]))
def test_the_root_of_a_softplus_keeps_its_tails(implementation):
    logits = torch.tensor([[-150.0], [-25], [-19], [0], [30], [1e30]])
    given = {"logits": logits, "k": 1, "scoring": "sqrt_softplus", "renormalize": False}
    weights, _ = run("route", implementation, given)
    exact = logits.double().logaddexp(torch.zeros(1)).sqrt()
    assert_close([weights / exact], [torch.ones(6, 1)], 1e-5)


@pytest.mark.parametrize("implementation", implementations(append.APPEND))
@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf])
def test_a_bad_scale_on_the_device_writes_nan(implementation, scale):
    given = append.mapped(append.append_inputs, cache_dtype=append.E4M3)()
    given["k_scale"] = torch.tensor(scale)
    if implementation == "xla":
        keys, values = run("append_to_cache", "xla", given)
    else:
        keys, values = (x.float() for x in Call(append.APPEND, implementation, given).run())
    assert keys.isnan().sum() == (given["slot_mapping"] >= 0).sum() * given["k"][0, 0].numel()
    assert not values.isnan().any()


def test_bad_indices_are_named_when_contents_are_checked(device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    appended, routed = append.mapped(append.append_inputs)(), select.table_inputs()
    slots = torch.zeros_like(appended["slot_mapping"])
    turned = rotary.inputs(rows=4)
    for function, given, message in [
        (mg.append_to_cache, appended | {"slot_mapping": slots}, "got slot 0 for tokens 0 and 1"),
        (mg.append_to_cache, appended | {"slot_mapping": slots + 10**6}, "below the cache's"),
        (mg.rotary_embedding, turned | {"positions": turned["positions"] + 4}, r"in \[0, 4\)"),
        (mg.route, routed | {"token_ids": routed["token_ids"] + 99}, "token_ids: expected entry 0"),
        (mg.route, routed | {"table": routed["table"] + 64}, "table: expected entries in"),
    ]:
        with pytest.raises(ValueError, match=message):
            function(**moved(given, device))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_engines_step_fills_its_joint_cache_in_place(device, compiled):
    """Flat tokens from one projection, one table for cos and sin, and vLLM's cache."""
    q, k, v = normal((7, 8, 32), BF16, 0).to(device).split([4, 2, 2], 1)
    cos, sin = normal((20, 32), BF16, 1).to(device).chunk(2, -1)
    slots = torch.tensor([9, 3, -1, 40, 41, 0, 63], device=device)
    angles = {"cos": cos, "sin": sin, "positions": slots % 20, "k_weight": cos[0].tile(2)}
    scale = torch.tensor([0.5], device=device)

    def caches(joint):
        return dict(zip(("k_cache", "v_cache"), joint.transpose(1, 2).split(32, -1), strict=True))

    def step(joint):
        places = {**caches(joint), "slot_mapping": slots, "k_scale": scale}
        return mg.rotary_embedding_append(q, k, v, **angles, **places)

    fused, apart = (torch.zeros(4, 2, 16, 64, dtype=BF16, device=device) for _ in range(2))
    out = (torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step)(fused)
    turned_q, turned_k = mg.rotary_embedding_qk(q, k, **angles)
    mg.append_to_cache(turned_k, v, **caches(apart), slot_mapping=slots, k_scale=0.5)
    assert_same_bits([out, fused], [turned_q, apart])
    assert torch.equal(fused[2, :, 8], torch.cat([2 * turned_k[3], v[3]], -1))


def test_caches_that_share_channels_are_refused(device):
    k, joint = torch.zeros(1, 2, 32, device=device), torch.zeros(4, 16, 2, 64, device=device)
    slots = torch.tensor([0], device=device)
    with pytest.raises(ValueError, match=r"k_cache: .* overlaps v_cache"):
        mg.append_to_cache(k, k, joint[..., :32], joint[..., 24:56], slot_mapping=slots)


@pytest.mark.parametrize("quantize", ["row", "group"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 3, 264), BF16),
        ((5, 131), FP16),
        ((3, 7168), FP32),
        ((2, 20000), BF16),
        # With so many rows, a GPU's threads hold several vectors each.
        ((4300, 128), BF16),
        ((2800, 200), BF16),
        ((140, 4096), BF16),
    ],
)
def test_a_quantized_result_has_the_bits_of_the_quantizer(shape, dtype, quantize, device):
    x, other = moved(gate.inputs(shape, dtype), device).values()
    x.view(-1, shape[-1])[0, -1], x.view(-1, shape[-1])[1] = torch.inf, 0
    weight = other.flatten()[: shape[-1]]
    for function in (
        partial(mg.gated_activation, x, other, gate_limit=9.0),
        partial(mg.rms_norm, x, weight),
        partial(mg.rms_norm, x, weight, weight.flip(0), weight_offset=1.0, gate=other),
        partial(mg.rms_norm, x, residual=other.float()),
    ):
        plain = function()
        out, *rest = plain if isinstance(plain, tuple) else [plain]
        wanted = *mg.quantize_fp8(out, granularity=quantize), *rest
        assert_same_bits(function(quantize=quantize), wanted)


@pytest.mark.parametrize("powers", [False, True])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_jax_quantizes_as_pytorch_does(implementation, powers):
    options = {"quantize": "group", "power_of_two_scales": powers}
    for name, given, tolerance in (
        ("gated_activation", gate.exact_gate_inputs((4, 200), BF16, **options), 0),
        ("rms_norm", gate.norm_inputs((4, 200), BF16, **options), 2**-7),
    ):
        arrays, rest = split(given, "cpu")
        results = getattr(merganser.jax, name)(**arrays, **rest, implementation=implementation)
        assert_close(to_torch(results), getattr(mg, name)(**given), tolerance)
