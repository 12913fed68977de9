"""Whole decode steps of DeepSeek-V3.2, GLM-5 and DeepSeek-V4, against transformers.

Sparse attention is left out. The first two have so few tokens that their indexers select every
key, and V4 has only sliding-window layers, which have no compressor and no indexer.
"""

from functools import partial

import pytest
import torch

import merganser.torch as mg
from decode_steps import (
    LATENTS,
    TOKENS,
    LatentAttention,
    Pages,
    angles,
    assert_matches,
    by_head,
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
)
from language_models import CONFIGURATIONS, VOCABULARY

EVERY_KEY = {"index_topk": TOKENS, "index_n_heads": 2}
V3 = CONFIGURATIONS["deepseek_v3"] | LATENTS | EVERY_KEY
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
MODELS = {
    "deepseek_v32": V3 | {"rope_parameters": YARN},
    "glm_moe_dsa": V3 | {"n_group": 1, "topk_group": 1, "qk_nope_head_dim": 24, "v_head_dim": 32},
}
V4 = {
    "layer_types": ["sliding_attention"] * 2,
    "mlp_layer_types": ["hash_moe", "moe"],
    "num_key_value_heads": 1,
    "sliding_window": 5,
    "q_lora_rank": 16,
    "o_groups": 2,
    "o_lora_rank": 16,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
    "swiglu_limit": 1.5,  # which these activations reach
}


def expand_stored(attention, expand, latent, k_rope):
    """transformers has the first channels of all pairs before the second ones."""
    pairs = torch.stack(k_rope[:, 0].chunk(2, -1), -1).flatten(-2)
    latent, pairs = attention.stored(latent[:, 0], pairs)
    return expand(latent[:, None], torch.cat([pairs[..., ::2], pairs[..., 1::2]], -1)[:, None])


@pytest.mark.parametrize("cache_dtype", [None, torch.uint8], ids=["plain", "656_bytes"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_decoding_matches_the_model(name, cache_dtype, device):
    for dtype in dtypes(device):
        model = load(new_model(name, MODELS[name], dtype), device, dtype)
        parts = []
        for layer in model.model.layers:
            own = layer.self_attn
            attention = LatentAttention(own, angles(model), cache_dtype)
            parts.append((attention, deepseek_mlp(layer.mlp)))
            if cache_dtype:
                own.expand_kv = partial(expand_stored, attention, own.expand_kv)
        assert_matches(model, *decode(model, residual_step(model, parts)))


def window_attention(model, layer):
    """Each latent is a key and a value, so the result has to be turned back."""
    tables = angles(model, doubled=False, layer_type="main")
    pages, size = Pages(model.device, 8), layer.head_dim
    cache = layer.kv_proj.weight.new_empty(*pages.shape, size)
    norms = {
        "q_weight": torch.ones_like(layer.kv_norm.weight),
        "k_weight": layer.kv_norm.weight,
        "eps": model.config.rms_norm_eps,
    }
    groups = layer.o_a_proj.weight.unflatten(0, (model.config.o_groups, -1)).mT

    def attend(x, position):
        turn = {"positions": pages.positions[position], "interleaved": True, "offset": size - 64}
        q = project(norm(project(x, layer.q_a_proj), layer.q_a_norm), layer.q_b_proj)
        q, latent = (y.unflatten(-1, (-1, size)) for y in (q, project(x, layer.kv_proj)))
        q, latent = mg.rotary_embedding_qk(q, latent, *tables, **turn, **norms)
        mg.append_to_latent_cache(latent[:, :, 0], cache, slot_mapping=pages.slots[position])
        out = mg.mla_attention(
            q,
            cache,
            pages.table,
            pages.lengths[position],
            scale=layer.scaling,
            window=layer.sliding_window - 1,
            sinks=layer.sinks,
        )
        out = mg.rotary_embedding(out, *tables, **turn, inverse=True)
        out = by_head(out.flatten(2).unflatten(-1, (len(groups), -1)), groups)
        return project(out.flatten(2), layer.o_b_proj)

    return attend


def clamped_experts(block):
    """The shared expert is not in MXFP4, and so cannot join the others."""
    router, shared, limit = block.gate, block.shared_experts, block.experts.limit
    packed = in_mxfp4(block.experts.gate_up_proj, block.experts.down_proj)
    gate_up = gate_and_up(shared)

    def layer(x, tokens):
        if block.is_hash:
            choice = {"table": router.tid2eid, "token_ids": tokens}
        else:
            choice = {"bias": router.e_score_correction_bias}
        logits, scale = mg.linear(x, router.weight), router.routed_scaling_factor
        weights, ids = mg.route(
            logits, router.top_k, scoring="sqrt_softplus", scale=scale, **choice
        )
        routed = mg.moe(x, *packed, ids, weights, gate_limit=limit)
        hidden = mg.gated_linear(x, gate_up, gate_limit=limit)
        return mg.gemm(hidden, shared.down_proj.weight.T, c=routed)

    return layer


def v4_step(model):
    config, head = model.config, model.model.hc_head
    read = partial(mg.hyper_connection_read, eps=config.hc_eps, norm_eps=config.rms_norm_eps)
    layers = [
        (layer, window_attention(model, layer.self_attn), clamped_experts(layer.mlp))
        for layer in model.model.layers
    ]
    # The head is a read whose other two results go unused.
    head_weights = [
        torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])
        for x, rows in ((head.hc_fn, 24), (head.hc_scale, 3), (head.hc_base, 24))
    ]

    def connect(streams, connection, own_norm, function, argument):
        x, post, mix = read(streams, connection.fn, connection.scale, connection.base)
        return mg.hyper_connection_write(streams, function(norm(x, own_norm), argument), post, mix)

    def step(x, tokens, position):
        streams = torch.stack([x] * config.hc_mult, 2)
        for layer, attend, experts in layers:
            streams = connect(streams, layer.attn_hc, layer.input_layernorm, attend, position)
            streams = connect(
                streams, layer.ffn_hc, layer.post_attention_layernorm, experts, tokens
            )
        return norm(read(streams, *head_weights)[0], model.model.norm)

    return step


@torch.no_grad()
def test_decoding_matches_deepseek_v4(device):
    for dtype in dtypes(device):
        model = new_model("deepseek_v4", V4, dtype)
        router = model.model.layers[0].mlp.gate
        router.tid2eid.copy_(torch.rand(VOCABULARY, router.num_experts).topk(router.top_k).indices)
        load(model, device, dtype)
        assert_matches(model, *decode(model, v4_step(model)))
