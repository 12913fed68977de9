"""top_k and route on rows that are hard to select from, and in the place of other libraries'."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import merganser.jax
import merganser.torch as mg
from cases import select
from cases.record import assert_close, assert_same_bits
from cases.rowwise import BF16, FP16, FP32, normal
from either_way import implementations, run
from harness import Call, variants
from merganser.compat import tokamax
from merganser.compat.quack import topk as quack

RECORD, _, ROUTE, _ = select.RECORDS


def hard_rows(columns, dtype):
    noise, column = normal((columns,), FP32, 0), torch.arange(columns)
    limits = torch.finfo(dtype)
    specials = [torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, limits.max, limits.min]
    specials += [limits.tiny * limits.eps, -limits.tiny * limits.eps]
    rows = [
        noise,
        noise.round(),
        noise.sort().values,
        noise.sort(descending=True).values,
        -noise.abs(),
        1 + noise * 1e-6,
        noise * limits.tiny,
        noise * 0,  # zeros of both signs
        noise.where(column % 97 == 5, -torch.inf),
        noise.where(column % 97 != 5, torch.nan),
        noise + 10 * (column // 512 % 16 == 0),  # winners that all fall to one warp
        torch.tensor(specials)[noise.argsort() % len(specials)],
        *(torch.full_like(noise, value) for value in specials[:4]),
    ]
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize("variant", variants(RECORD))
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("columns", "k"),
    [(128, 8), (899, 32), (256, 200), (8320, 2048), (32768, 2048), (70001, 50), (50000, 30000)],
)
def test_hard_rows_follow_the_total_order(variant, dtype, columns, k):
    x = hard_rows(columns, dtype)
    wanted = select.largest(x, k)
    for ordered in (True, False):
        call = Call(RECORD, variant, {"x": x, "k": k, "sorted": ordered})
        outputs = call.run()
        assert_same_bits(call.run(), outputs)
        values, indices = outputs[0].cpu(), outputs[1].cpu().long()
        assert torch.equal(indices.sort().values, wanted.sort().values)
        assert not ordered or torch.equal(indices, wanted)
        picked = x.gather(-1, indices)
        assert torch.equal(values.isnan(), picked.isnan())
        assert_same_bits([values[~values.isnan()]], [picked[~picked.isnan()]])


@pytest.mark.parametrize("variant", variants(ROUTE))
@pytest.mark.parametrize("options", [{}, select.DEEPSEEK, {"bias": FP32}], ids=str)
def test_a_token_of_nans_gets_distinct_experts_and_spoils_no_other(variant, options):
    arguments = select.route_inputs((3, 128), 8, **options)
    arguments["logits"][1] = torch.nan
    weights, ids = (x.cpu() for x in Call(ROUTE, variant, arguments).run())
    assert ids[1].tolist() == list(range(8))
    assert weights[1].isnan().all()
    assert_close([weights[::2], ids[::2]], [x[::2] for x in ROUTE.reference(**arguments)], 2e-6)


def test_scores_that_underflow_give_zeros_and_still_choose_by_logits(device):
    logits = torch.tensor([-900.0, -800, -torch.inf, -700], device=device, requires_grad=True)
    weights, ids = mg.route(logits, 3, scoring="sigmoid")
    assert ids.tolist() == [3, 1, 0]
    assert weights.tolist() == [0, 0, 0]
    assert torch.autograd.grad(weights.sum(), logits)[0].tolist() == [0, 0, 0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize(("experts", "groups", "limit"), [(1025, 1, "1024 ex"), (128, 64, "32 gr")])
def test_a_gpu_states_the_routers_limits(experts, groups, limit):
    with pytest.raises(NotImplementedError, match=f"needs at most {limit}"):
        mg.route(torch.zeros(1, experts, device="cuda"), 2, groups=groups)


@pytest.mark.parametrize("implementation", implementations(ROUTE))
@pytest.mark.parametrize("offset", [-3e38, -1e9, 2.0**20, 1e30])
def test_a_softmax_is_exact_at_any_offset(implementation, offset):
    """Where the offset swallows the differences, all weights are equal."""
    logits = (4 * normal((5, 40), FP32, 0)).round() + offset
    logits[:, 7] = -torch.inf
    exact = logits.double()
    weights, ids = run("route", implementation, {"logits": logits, "k": 6, "renormalize": False})
    assert torch.equal(ids.long(), select.largest(logits, 6))
    assert_close([weights], [exact.softmax(1).gather(1, ids.long())], 1e-5)
    values, _ = run("top_k", implementation, {"x": logits, "k": 6, "softmax": True})
    assert_close([values], [exact.gather(1, ids.long()).softmax(1)], 1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_lowering_too_chooses_by_logits_where_scores_tie(scoring):
    logits = torch.tensor([[-300.0, 500, -200, 30, 40]])
    _, ids = run("route", "xla", {"logits": logits, "k": 4, "scoring": scoring})
    assert ids.tolist() == [[1, 4, 3, 2]]


def test_the_bias_receives_no_gradient():
    logits, bias = (normal(shape, FP32, 0).requires_grad_() for shape in ((3, 16), (16,)))
    mg.route(logits, 2, bias=bias)[0].square().sum().backward()
    assert bias.grad is None
    assert logits.grad.any()

    def loss(bias):
        return (merganser.jax.route(jnp.eye(16), 2, bias=bias)[0] ** 2).sum()

    assert not jax.grad(loss)(jnp.arange(16.0)).any()


@pytest.mark.parametrize("function", [merganser.jax.top_k, merganser.jax.route])
def test_vmap_folds_into_rows(function):
    mapped = jax.vmap(jax.grad(lambda x: (function(x, 2)[0] ** 2).sum()))
    assert "scan" not in str(jax.make_jaxpr(mapped)(jnp.ones((3, 4, 16))))


def assert_routes_as(router, **options):
    torch.manual_seed(0)
    torch.nn.init.normal_(router.weight, std=0.2)
    hidden = torch.randn(50, 32, requires_grad=True)
    upstream = torch.randn(50, len(router.weight))

    def results(weights, ids):
        by_expert = torch.zeros_like(upstream).scatter(-1, ids.long(), weights)
        return by_expert, *torch.autograd.grad(by_expert, (hidden, router.weight), upstream)

    ours = mg.route(hidden @ router.weight.T, router.top_k, **options)
    assert_close(results(*ours), results(*router(hidden)[1:]), 2e-6)


@pytest.mark.parametrize("renormalize", [True, False])
def test_matches_the_router_of_deepseek_v3(renormalize):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as model

    config = model.DeepseekV3Config(hidden_size=32, norm_topk_prob=renormalize)
    router = model.DeepseekV3TopkRouter(config)
    router.e_score_correction_bias.copy_(normal((256,), FP32, 1) / 8)
    assert_routes_as(
        router,
        scoring="sigmoid",
        bias=router.e_score_correction_bias,
        groups=config.n_group,
        top_groups=config.topk_group,
        renormalize=renormalize,
        scale=config.routed_scaling_factor,
    )


@pytest.mark.parametrize("renormalize", [True, False])
def test_matches_the_router_of_qwen3_next(renormalize):
    from transformers.models.qwen3_next import modeling_qwen3_next as model

    config = model.Qwen3NextConfig(hidden_size=32, norm_topk_prob=renormalize)
    assert_routes_as(model.Qwen3NextTopKRouter(config), renormalize=renormalize)


@pytest.mark.parametrize("softmax", [False, True])
def test_quacks_functions(softmax, device):
    x, upstream = normal((5, 64), FP32, 0).to(device), normal((5, 8), FP32, 1).to(device)
    wanted, wanted_indices = x.requires_grad_().topk(8)
    wanted = wanted.softmax(-1) if softmax else wanted
    values, indices = quack.topk(x, 8, softmax)
    assert_close([values, indices], [wanted, wanted_indices], 2e-6)
    unseen = quack.topk_fwd(x, 8, softmax=softmax)
    assert not unseen[0].requires_grad
    gradients = (
        *torch.autograd.grad(values, x, upstream),
        quack.topk_bwd(upstream, *unseen, 64, softmax),
    )
    assert_close(gradients, 2 * torch.autograd.grad(wanted, x, upstream), 2e-6)
    with pytest.raises(ValueError, match="values: expected a tensor"):
        quack.topk_bwd(upstream, None, indices, 64, softmax=True)


def awkward_scores(device):
    scores = np.float32([[1, 3, 3, 9], [np.nan, 2, -np.inf, 4], [np.nan, -np.inf, np.nan, np.nan]])
    return jax.device_put(scores, jax.devices(device)[0])


def test_tokamaxs_top_k_leaves_out_what_is_not_eligible(device):
    scores = awkward_scores(device)
    assert tokamax.top_k(scores, 3).tolist() == [[3, 1, 2], [3, 1, -1], [-1, -1, -1]]
    lengths = np.int32([3, 2, 9])
    indices, bits = tokamax.top_k(scores.view("int32"), 2, lengths, return_scores=True)
    assert indices.tolist() == [[1, 2], [1, -1], [-1, -1]]
    assert np.asarray(bits).view("float32").tolist() == [[3, 3], [2, -np.inf], [-np.inf, -np.inf]]
    with pytest.raises(ValueError, match="scores: expected"):
        tokamax.top_k(scores.astype("float16"), 2)


def test_tokamaxs_router_puts_nans_last(device):
    weights, experts = tokamax.router_topk(awkward_scores(device).astype("bfloat16"), 2)
    assert experts.tolist() == [[3, 1], [3, 1], [0, 1]]
    np.testing.assert_array_equal(weights, np.float32([[9, 3], [4, 2], [np.nan] * 2]), strict=True)
