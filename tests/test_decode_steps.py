"""Whole decode steps of Qwen3-Next, Qwen3.5 and gpt-oss, against transformers."""

import pytest
import torch

import merganser.torch as mg
from decode_steps import (
    BATCH,
    Pages,
    angles,
    assert_matches,
    decode,
    dense_mlp,
    dtypes,
    in_mxfp4,
    load,
    new_model,
    project,
    residual_step,
    with_shared,
)
from language_models import CONFIGURATIONS


class Attention:
    def __init__(self, layer, angles):
        self.layer, self.angles = layer, angles
        weight, heads = layer.k_proj.weight, layer.config.num_key_value_heads
        self.pages = Pages(weight.device, 4)
        self.caches = weight.new_empty(2, *self.pages.shape, heads, layer.head_dim).unbind()

    def project(self, x, name, width=1):
        heads = project(x, getattr(self.layer, name))
        return heads.unflatten(-1, (-1, width * self.layer.head_dim))

    def attend(self, q, x, position, norms, **options):
        pages = self.pages
        slots, positions = pages.slots[position], pages.positions[position]
        k, v = self.project(x, "k_proj"), self.project(x, "v_proj")
        q = mg.rotary_embedding_append(
            q, k, v, *self.angles, *self.caches, slots, positions=positions, **norms
        )
        return mg.paged_attention(q, *self.caches, pages.table, pages.lengths[position], **options)


class GatedAttention(Attention):
    def __call__(self, x, position):
        layer = self.layer
        q, gate = self.project(x, "q_proj", 2).chunk(2, -1)
        norms = {"q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight}
        out = self.attend(q, x, position, norms | {"weight_offset": 1.0})
        out = mg.gated_activation(gate, out, activation="sigmoid")
        return project(out.flatten(2), layer.o_proj)


class SinkAttention(Attention):
    def __call__(self, x, position):
        layer = self.layer
        window = layer.sliding_window and layer.sliding_window - 1
        q = self.project(x, "q_proj")
        out = self.attend(q, x, position, {}, sinks=layer.sinks, window=window)
        return project(out.flatten(2), layer.o_proj)


class GatedDeltaNet:
    def __init__(self, net):
        self.layer = net
        if hasattr(net, "in_proj_qkvz"):
            # The checkpoint has the projections' rows by key head. An engine sorts them once.
            weights = (x.weight.T[None] for x in (net.in_proj_qkvz, net.in_proj_ba))
            parts = [x[0].flatten(1).T for x in net.fix_query_key_value_ordering(*weights)]
        else:
            parts = [getattr(net, f"in_proj_{name}").weight for name in ("qkv", "z", "b", "a")]
        self.weight = torch.cat(parts)
        self.sizes = [net.conv_dim, *map(len, parts[-3:])]
        self.pools = (
            self.weight.new_zeros(BATCH, net.conv_kernel_size - 1, net.conv_dim),
            self.weight.new_zeros(BATCH, net.num_v_heads, net.head_k_dim, net.head_v_dim).float(),
        )

    def __call__(self, x, position):
        net = self.layer
        qkv, gate, beta, g = mg.linear(x, self.weight).split(self.sizes, -1)
        out = mg.gated_delta_rule_decode_step(
            qkv,
            g,
            beta,
            gate.unflatten(-1, (net.num_v_heads, -1)),
            *self.pools,
            conv_weight=net.conv1d.weight[:, 0],
            norm_weight=net.norm.weight,
            gate="softplus",
            a_log=net.A_log,
            dt_bias=net.dt_bias,
            l2norm=True,
            beta_sigmoid=True,
        )
        return project(out.flatten(2), net.out_proj)


def qwen_experts(block):
    gate_up, down = with_shared(block.experts, block.shared_expert)
    shared_gate = block.shared_expert_gate.weight.repeat(len(down) - block.gate.num_experts, 1)

    def layer(x):
        weights, ids = mg.route(mg.linear(x, block.gate.weight), block.gate.top_k)
        shared_weights = mg.linear(x, shared_gate, activation="sigmoid")
        return mg.moe(x, gate_up, down, ids, weights, shared_weights=shared_weights)

    return layer


def gpt_oss_experts(block):
    experts, router = block.experts, block.router
    packed = in_mxfp4(experts.gate_up_proj.mT, experts.down_proj.mT)

    def layer(x):
        weights, ids = mg.route(project(x, router), router.top_k)
        return mg.moe(
            x,
            *packed,
            ids,
            weights,
            gate_up_bias=experts.gate_up_proj_bias,
            down_bias=experts.down_proj_bias,
            activation="swiglu_oai",
            gate_layout="interleaved",
        )

    return layer


def qwen_layer(model, layer):
    if hasattr(layer, "linear_attn"):
        mixer = GatedDeltaNet(layer.linear_attn)
    else:
        # Qwen3.5 has a position in time, height and width, which are equal for text.
        axes = (1,) if model.config.model_type == "qwen3_next" else (3, 1)
        mixer = GatedAttention(layer.self_attn, angles(model, axes=axes))
    return mixer, (qwen_experts if hasattr(layer.mlp, "experts") else dense_mlp)(layer.mlp)


def gpt_oss_layer(model, layer):
    return SinkAttention(layer.self_attn, angles(model, doubled=False)), gpt_oss_experts(layer.mlp)


# A quarter of a head turns, and a GPU turns multiples of 16 channels.
QWEN3_NEXT = {"head_dim": 64, "shared_expert_intermediate_size": 32}
QWEN3_5 = {
    "head_dim": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_value_heads": 8,
}
GPT_OSS = {
    "head_dim": 16,
    "intermediate_size": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "sliding_window": 5,
}
# The configuration, the parts of a layer, and what the norms add to their weights.
MODELS = {
    "qwen3_next": (QWEN3_NEXT, qwen_layer, 1.0),
    "qwen3_5_text": (QWEN3_5, qwen_layer, 1.0),
    "qwen3_5_moe_text": (QWEN3_5, qwen_layer, 1.0),
    "gpt_oss": (GPT_OSS, gpt_oss_layer, 0.0),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_decoding_matches_the_model(name, device):
    options, parts_of, weight_offset = MODELS[name]
    for dtype in dtypes(device):
        model = load(new_model(name, CONFIGURATIONS.get(name, {}) | options, dtype), device, dtype)
        parts = [parts_of(model, layer) for layer in model.model.layers]
        assert_matches(model, *decode(model, residual_step(model, parts, weight_offset)))
