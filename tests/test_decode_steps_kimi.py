"""Whole decode steps of Kimi-Linear, against transformers, and of Kimi-K3, against float64.

transformers has no Kimi-K3. The reference has the layers that vLLM 0.36 gives it, but for those
with sparse attention.
"""

import torch
from torch.nn.functional import conv1d, pad, rms_norm, scaled_dot_product_attention, silu

import merganser.torch as mg
from cases.record import assert_close
from decode_steps import (
    BATCH,
    LATENTS,
    TOKENS,
    TOLERANCES,
    LatentAttention,
    assert_matches,
    decode,
    deepseek_mlp,
    dtypes,
    gate_and_up,
    in_mxfp4,
    load,
    new_model,
    norm,
    project,
    residual_step,
    sigmoid_route,
)
from language_models import CONFIGURATIONS

KIMI_LINEAR = CONFIGURATIONS["kimi_linear"] | LATENTS | {"linear_head_dim": 128}
KIMI_K3 = KIMI_LINEAR | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "q_lora_rank": 16,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.0,
}
LAYERS_IN_A_BLOCK = 2


class DeltaAttention:
    def __init__(self, layer, gate):
        self.layer, self.gate = layer, gate
        self.weight = torch.cat([x.weight for x in (layer.q_proj, layer.k_proj, layer.v_proj)])
        self.pools = (
            self.weight.new_zeros(BATCH, layer.conv_kernel_size - 1, layer.conv_dim),
            self.weight.new_zeros(BATCH, layer.num_heads, layer.head_dim, layer.head_dim).float(),
        )

    def heads(self, x, position):
        layer, forget = self.layer, self.layer.forget_gate
        shape = layer.num_heads, layer.head_dim
        if hasattr(layer, "g_proj"):
            norm_gate = project(x, layer.g_proj)
        else:
            norm_gate = project(project(x, layer.g_a_proj), layer.g_b_proj)
        return mg.kda_decode_step(
            mg.linear(x, self.weight),
            project(project(x, forget.f_a_proj), forget.f_b_proj).unflatten(-1, shape),
            project(x, layer.b_proj),
            norm_gate.unflatten(-1, shape),
            *self.pools,
            conv_weight=layer.conv1d.weight[:, 0],
            norm_weight=layer.o_norm.weight,
            gate_activation="sigmoid",
            eps=layer.o_norm.variance_epsilon,
            gate=self.gate,
            a_log=forget.A_log.flatten(),
            dt_bias=forget.dt_bias.view(shape),
            l2norm=True,
            beta_sigmoid=True,
        ).flatten(2)

    def __call__(self, x, position):
        return project(self.heads(x, position), self.layer.o_proj)


@torch.no_grad()
def test_decoding_matches_kimi_linear(device):
    for dtype in dtypes(device):
        model = load(new_model("kimi_linear", KIMI_LINEAR, dtype), device, dtype)
        first, second = model.model.layers
        parts = [
            (DeltaAttention(first.self_attn, "softplus"), deepseek_mlp(first.mlp)),
            (LatentAttention(second.self_attn), deepseek_mlp(second.mlp)),
        ]
        assert_matches(model, *decode(model, residual_step(model, parts)))


def new_k3(dtype):
    """Kimi-Linear's weights, and those that K3 adds. Its forward method is not K3's."""
    model = new_model("kimi_linear", KIMI_K3, dtype)
    hidden = model.config.hidden_size

    def linear(outputs):
        return torch.nn.Linear(hidden, outputs, bias=False)

    for layer in model.model.layers:
        layer.self_attn.g_proj = linear(layer.self_attn.o_proj.in_features)
        layer.queries = linear(2)
        if hasattr(layer.mlp, "experts"):
            layer.mlp.to_latent, layer.mlp.from_latent = linear(hidden), linear(hidden)
            layer.mlp.latent_norm = torch.nn.RMSNorm(hidden, model.config.rms_norm_eps)
    model.model.queries = linear(1)
    return model


def k3_mlp(block):
    """A function that adds to a total. The routed experts work between two more projections."""
    dense = getattr(block, "shared_experts", block)
    gate_up = gate_and_up(dense)

    def add_dense(x, total):
        hidden = mg.gated_linear(x, gate_up, activation="situ")
        return mg.gemm(hidden, dense.down_proj.weight.T, c=total)

    if dense is block:
        return add_dense
    packed = in_mxfp4(block.experts.gate_up_proj, block.experts.down_proj)

    def add_experts(x, total):
        weights, ids = sigmoid_route(x, block.gate)
        routed = mg.moe(project(x, block.to_latent), *packed, ids, weights, activation="situ")
        routed = norm(routed, block.latent_norm)
        return mg.gemm(routed, block.from_latent.weight.T, c=add_dense(x, total))

    return add_experts


def k3_step(model, mixers):
    layers = model.model.layers
    mlps = [k3_mlp(layer.mlp) for layer in layers]

    def step(total, tokens, position):
        blocks = []

        def read(query, own_norm):
            sources = torch.stack([*blocks, total], -2)
            x = mg.attention_residual(sources, query, eps=model.config.rms_norm_eps)
            return norm(x, own_norm)

        for index, (layer, mixer, mlp) in enumerate(zip(layers, mixers, mlps, strict=True)):
            x = read(layer.queries.weight[0], layer.input_layernorm)
            if index % LAYERS_IN_A_BLOCK == 0:
                blocks.append(total)
                total = None
            heads = mixer.heads(x, position)
            if isinstance(mixer, LatentAttention):
                gate = project(x, layer.self_attn.g_proj)
                heads = mg.gated_activation(gate, heads, activation="sigmoid")
            total = mg.gemm(heads, layer.self_attn.o_proj.weight.T, c=total)
            total = mlp(read(layer.queries.weight[1], layer.post_attention_layernorm), total)
        return read(model.model.queries.weight[0], model.model.norm)

    return step


def plain_norm(x, module):
    return rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


def plain_delta(layer, x):
    forget, shape = layer.forget_gate, (layer.num_heads, layer.head_dim)
    qkv = torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)
    qkv = silu(conv1d(pad(qkv.mT, (3, 0)), layer.conv1d.weight, groups=layer.conv_dim)).mT
    q, k, v = qkv.unflatten(-1, (3, *shape)).unbind(2)
    q, k = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (q, k))
    g = (forget.f_b_proj(forget.f_a_proj(x)) + forget.dt_bias).unflatten(-1, shape)
    decay, beta = (-5 * (forget.A_log.exp() * g).sigmoid()).exp(), layer.b_proj(x).sigmoid()
    state, out = x.new_zeros(BATCH, *shape, layer.head_dim), []
    for t in range(TOKENS):
        state = state * decay[:, t, :, :, None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        out.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * layer.head_dim**-0.5)
    return plain_norm(torch.stack(out, 1), layer.o_norm).flatten(2)


def plain_attention(layer, x, stored):
    q = layer.q_b_proj(plain_norm(layer.q_a_proj(x), layer.q_a_layernorm))
    latent, k_rope = layer.kv_a_proj_with_mqa(x).split([512, 64], -1)
    latent, k_rope = stored(plain_norm(latent, layer.kv_a_layernorm), k_rope)
    k, v = layer.expand_kv(latent[:, None], k_rope[:, None])
    q = q.unflatten(-1, (layer.num_heads, -1)).transpose(1, 2)
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def plain_mlp(block, x):
    def situ(gate, up):
        return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()

    if not hasattr(block, "experts"):
        return block.down_proj(situ(block.gate_proj(x), block.up_proj(x)))
    scores = (x @ block.gate.weight.T).sigmoid()
    ids = (scores + block.gate.e_score_correction_bias).topk(block.gate.top_k).indices
    weights = scores.gather(-1, ids) / scores.gather(-1, ids).sum(-1, keepdim=True)
    z = torch.einsum("btd,btkid->btki", block.to_latent(x), block.experts.gate_up_proj[ids])
    hidden = weights[..., None] * situ(*z.chunk(2, -1))
    routed = torch.einsum("btki,btkdi->btd", hidden, block.experts.down_proj[ids])
    return block.from_latent(block.latent_norm(routed)) + plain_mlp(block.shared_experts, x)


def plain_k3(model, tokens, stored):
    """The last source is the sum of the present block's outputs."""
    sources = [model.model.embed_tokens(tokens)]

    def read(query, own_norm):
        x = torch.stack(sources, -2)
        shares = (rms_norm(x, query.shape, eps=model.config.rms_norm_eps) @ query).softmax(-1)
        return plain_norm((shares[..., None] * x).sum(-2), own_norm)

    for index, layer in enumerate(model.model.layers):
        x, mixer = read(layer.queries.weight[0], layer.input_layernorm), layer.self_attn
        if index % LAYERS_IN_A_BLOCK == 0:
            sources.append(torch.zeros_like(x))
        is_delta = layer.block_type == "linear_attention"
        heads = plain_delta(mixer, x) if is_delta else plain_attention(mixer, x, stored)
        sources[-1] += mixer.o_proj(heads * mixer.g_proj(x).sigmoid())
        x = read(layer.queries.weight[1], layer.post_attention_layernorm)
        sources[-1] += plain_mlp(layer.mlp, x)
    return model.lm_head(read(model.model.queries.weight[0], model.model.norm))


@torch.no_grad()
def test_decoding_matches_kimi_k3(device):
    for dtype in dtypes(device):
        model = load(new_k3(dtype), device, dtype)
        *delta, last = (layer.self_attn for layer in model.model.layers)
        attention = LatentAttention(last, cache_dtype=torch.float8_e4m3fn)
        mixers = [*(DeltaAttention(layer, "bounded") for layer in delta), attention]
        tokens, logits = decode(model, k3_step(model, mixers))
        expected = plain_k3(model.cpu().double(), tokens, attention.stored)
        assert_close([logits], [expected], TOLERANCES[dtype])
