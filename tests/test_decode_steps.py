"""Whole decode steps of transformers' models, in which every sum and product is an operator's."""

import pytest
import torch
import transformers

import merganser.torch as mg
from cases.record import assert_close
from language_models import COMMON, CONFIGURATIONS, VOCABULARY

BATCH, TOKENS, PAGE_SIZE = 2, 11, 4
PAGES = -(-TOKENS // PAGE_SIZE)


class Attention:
    """A layer's paged cache, with each request's pages scattered."""

    def __init__(self, model, layer):
        config, self.layer = model.config, layer.self_attn
        self.caches = torch.empty(
            2, BATCH * PAGES, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        )
        self.table = torch.randperm(BATCH * PAGES).view(BATCH, PAGES).int()
        tables = model.model.rotary_emb(torch.empty(0), torch.arange(TOKENS)[None])
        # Some models give each angle twice.
        repeats = 1 if config.model_type == "gpt_oss" else 2
        self.angles = [x[0, :, : x.shape[-1] // repeats] for x in tables]

    def project(self, x, name, width=1):
        projection = getattr(self.layer, name)
        heads = mg.linear(x, projection.weight, projection.bias)
        return heads.unflatten(-1, (-1, width * self.layer.head_dim))

    def attend(self, q, x, position, norms, **options):
        positions = torch.full((BATCH, 1), position)
        slots = self.table[:, position // PAGE_SIZE, None] * PAGE_SIZE + position % PAGE_SIZE
        k, v = self.project(x, "k_proj"), self.project(x, "v_proj")
        q = mg.rotary_embedding_append(
            q, k, v, *self.angles, *self.caches, slots, positions=positions, **norms
        )
        lengths = torch.full((BATCH,), position + 1)
        return mg.paged_attention(q, *self.caches, self.table, lengths, **options)


class GatedAttention(Attention):
    def __call__(self, x, position):
        layer = self.layer
        q, gate = self.project(x, "q_proj", 2).chunk(2, -1)
        norms = {"q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight}
        out = self.attend(q, x, position, norms | {"weight_offset": 1.0})
        out = mg.gated_activation(gate, out, activation="sigmoid")
        return mg.linear(out.flatten(2), layer.o_proj.weight)


class SinkAttention(Attention):
    def __call__(self, x, position):
        layer = self.layer
        window = layer.sliding_window and layer.sliding_window - 1
        q = self.project(x, "q_proj")
        out = self.attend(q, x, position, {}, sinks=layer.sinks, window=window)
        return mg.linear(out.flatten(2), layer.o_proj.weight, layer.o_proj.bias)


class GatedDeltaNet:
    def __init__(self, layer):
        self.layer = net = layer.linear_attn
        # The checkpoint has the projections' rows by key head. An engine sorts them once.
        weights = (x.weight.T[None] for x in (net.in_proj_qkvz, net.in_proj_ba))
        parts = [x[0].flatten(1).T for x in net.fix_query_key_value_ordering(*weights)]
        self.weight = torch.cat(parts)
        self.sizes = [net.conv_dim, *map(len, parts[3:])]
        self.pools = (
            torch.zeros(BATCH, net.conv_kernel_size - 1, net.conv_dim),
            torch.zeros(BATCH, net.num_v_heads, net.head_k_dim, net.head_v_dim),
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
        return mg.linear(out.flatten(2), net.out_proj.weight)


def qwen_experts(block):
    """The shared expert is twice as wide as the others, and so makes two."""
    experts, shared = block.experts, block.shared_expert
    halves = [x.weight.unflatten(0, (2, -1)) for x in (shared.gate_proj, shared.up_proj)]
    gate_up = torch.cat([experts.gate_up_proj, torch.cat(halves, 1)])
    down = torch.cat([experts.down_proj, torch.stack(shared.down_proj.weight.chunk(2, 1))])
    shared_gate = block.shared_expert_gate.weight.expand(2, -1)

    def layer(x):
        weights, ids = mg.route(mg.linear(x, block.gate.weight), block.gate.top_k)
        shared_weights = mg.linear(x, shared_gate, activation="sigmoid")
        return mg.moe(x, gate_up, down, ids, weights, shared_weights=shared_weights)

    return layer


def gpt_oss_experts(block):
    """In MXFP4. The model gets the weights as they are rounded."""
    experts, router = block.experts, block.router
    packed = []
    for weight in (experts.gate_up_proj, experts.down_proj):
        packed.append(mg.quantize_weight(weight.mT, "mxfp4"))
        weight.copy_(mg.dequantize_weight(packed[-1], torch.float32).mT)

    def layer(x):
        weights, ids = mg.route(mg.linear(x, router.weight, router.bias), router.top_k)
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
    mixer = GatedDeltaNet(layer) if hasattr(layer, "linear_attn") else GatedAttention(model, layer)
    return mixer, qwen_experts(layer.mlp)


# The configuration, the parts of a layer, and what the norms add to their weights.
MODELS = {
    "qwen3_next": (
        CONFIGURATIONS["qwen3_next"] | {"shared_expert_intermediate_size": 32},
        qwen_layer,
        1.0,
    ),
    "gpt_oss": (
        {
            "head_dim": 16,
            "intermediate_size": 64,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "sliding_window": 5,
        },
        lambda model, layer: (SinkAttention(model, layer), gpt_oss_experts(layer.mlp)),
        0.0,
    ),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_decoding_matches_the_model(name):
    options, parts_of, weight_offset = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | options)
    model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
    for parameter in model.parameters():  # Many start as zeros or ones.
        parameter += 0.1 * torch.randn_like(parameter)
    layers = [(layer, *parts_of(model, layer)) for layer in model.model.layers]

    def add_and_norm(x, residual, norm):
        options = {"eps": config.rms_norm_eps, "weight_offset": weight_offset}
        return mg.rms_norm(x, norm.weight, residual=residual, **options)

    def step(tokens, position):
        x = mg.gather_rows(model.model.embed_tokens.weight, tokens)[:, None]
        residual = torch.zeros_like(x)
        for layer, mixer, experts in layers:
            x, residual = add_and_norm(x, residual, layer.input_layernorm)
            x, residual = add_and_norm(mixer(x, position), residual, layer.post_attention_layernorm)
            x = experts(x)
        return mg.linear(add_and_norm(x, residual, model.model.norm)[0], model.lm_head.weight)

    tokens = torch.randint(1, VOCABULARY, (BATCH, TOKENS))
    logits = torch.cat([step(tokens[:, i], i) for i in range(TOKENS)], 1)
    assert_close([logits], [model(tokens).logits.double()], 1e-4)
