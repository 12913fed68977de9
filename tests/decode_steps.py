"""The parts of whole decode steps, in which every sum and product is an operator's."""

import torch
import transformers

import merganser.torch as mg
from cases.record import assert_close
from language_models import COMMON, EVERY_EXPERT, VOCABULARY, Operators

BATCH, TOKENS = 2, 11
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-5}
ALWAYS_FLOAT32 = ("_hc.", "hc_head.", "A_log", "dt_bias", "sinks")
# All that PyTorch may do in a step.
MOVES = {
    *("alias", "as_strided", "detach", "expand", "permute", "select", "slice", "split"),
    *("split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view"),
    *("_unsafe_view", "cat", "clone", "stack", "empty", "new_empty", "zeros_like"),
}
# The widths that a GPU takes.
LATENTS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}


def dtypes(device):
    return list(TOLERANCES) if device == "cpu" else [torch.bfloat16]


def new_model(name, options, dtype):
    """In bfloat16 a token takes every expert, so that no rounding changes a route."""
    torch.manual_seed(0)
    options = COMMON | options | ({} if dtype == torch.float32 else EVERY_EXPERT)
    config = transformers.AutoConfig.for_model(name, **options)
    return transformers.AutoModelForCausalLM.from_config(config).float().eval()


def load(model, device, dtype):
    """Gives the model weights that all count, and moves them to where they are served."""
    for name, x in model.state_dict().items():
        if x.is_floating_point():  # Many start as zeros or ones.
            x += 0.1 * torch.randn_like(x)
        if x.ndim == 2 and x.shape[1] > 128:  # or each softmax would see one key
            x *= (model.config.hidden_size / x.shape[1]) ** 0.5
        if name.endswith("A_log"):
            x -= 3  # so that the states remember
    for name, x in model.named_parameters():
        if not any(part in name for part in ALWAYS_FLOAT32):
            x.data = x.data.to(dtype)
    return model.to(device)


def decode(model, step):
    """Random tokens, and their logits from `step(embeddings, tokens, position)`."""
    tokens = torch.randint(1, VOCABULARY, (BATCH, TOKENS))
    columns = [x[:, None].contiguous().to(model.device) for x in tokens.T]

    def logits_at(position):
        x = mg.gather_rows(model.model.embed_tokens.weight, columns[position])
        return project(step(x, columns[position], position), model.lm_head)

    logits = [logits_at(position) for position in range(TOKENS - 1)]
    with Operators() as operators:
        logits.append(logits_at(TOKENS - 1))
    if model.device.type == "cpu":
        names = {x.removeprefix("aten::").split(".")[0] for x in operators.names}
        assert {x for x in names if not x.startswith("merganser::")} <= MOVES
    return tokens, torch.cat(logits, 1)


def assert_matches(model, tokens, logits):
    """Against the same weights in float32 on the CPU."""
    expected = model.cpu().float()(tokens, use_cache=False).logits
    assert_close([logits], [expected], TOLERANCES[logits.dtype])


def project(x, linear):
    return mg.linear(x, linear.weight, linear.bias)


def norm(x, module, **options):
    eps = module.eps if hasattr(module, "eps") else module.variance_epsilon
    return mg.rms_norm(x, module.weight, eps=eps, **options)


def residual_step(model, parts, weight_offset=0.0):
    """Of a model with one residual stream, from each layer's mixer and MLP."""

    def step(x, tokens, position):
        residual = torch.zeros_like(x)

        def add_and_norm(x, module):
            return norm(x, module, residual=residual, weight_offset=weight_offset)

        for layer, (mixer, mlp) in zip(model.model.layers, parts, strict=True):
            x, residual = add_and_norm(x, layer.input_layernorm)
            x, residual = add_and_norm(mixer(x, position), layer.post_attention_layernorm)
            x = mlp(x)
        return add_and_norm(x, model.model.norm)[0]

    return step


class Pages:
    """A layer's tables, with each request's pages scattered. All but `table` go by position."""

    def __init__(self, device, size):
        each = -(-TOKENS // size)
        self.shape = BATCH * each, size
        table = torch.randperm(BATCH * each).view(BATCH, each)
        positions = torch.arange(TOKENS)[:, None, None].repeat(1, BATCH, 1)
        slots = table[torch.arange(BATCH)[:, None], positions // size] * size + positions % size
        self.table, self.slots, self.positions, self.lengths = (
            x.int().contiguous().to(device)
            for x in (table, slots, positions, positions[..., 0] + 1)
        )


def angles(model, *, doubled=True, axes=(1,), **options):
    """The model's rotary tables. Most give each angle twice."""
    positions = torch.arange(TOKENS, device=model.device).expand(*axes, -1)
    tables = model.model.rotary_emb(torch.empty(0, device=model.device), positions, **options)
    return [x[0].chunk(2, -1)[0] if doubled else x[0] for x in tables]


def by_head(x, weight):
    """[B, 1, H, K] times [H, K, N]."""
    return mg.gemm(x[:, 0].transpose(0, 1), weight).transpose(0, 1)[:, None]


class LatentAttention:
    """The keys' up-projection goes to the queries, and that of the values to the result."""

    def __init__(self, layer, angles=None, cache_dtype=None):
        self.layer, self.angles = layer, angles
        weight = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1))
        self.keys, self.values = weight.split([layer.qk_nope_head_dim, layer.v_head_dim], 1)
        self.pages = Pages(weight.device, 8)
        width = 656 if cache_dtype == torch.uint8 else 576
        self.cache = weight.new_empty(*self.pages.shape, width, dtype=cache_dtype)
        self.writing, self.reading = {}, {}
        if cache_dtype == torch.float8_e4m3fn:
            scale = torch.tensor(0.03, device=weight.device)
            self.writing, self.reading = {"scale": scale}, {"kv_scale": scale}

    def heads(self, x, position):
        layer, pages = self.layer, self.pages
        if layer.q_lora_rank is None:
            q = project(x, layer.q_proj)
        else:
            q = project(norm(project(x, layer.q_a_proj), layer.q_a_layernorm), layer.q_b_proj)
        q, q_rope = q.unflatten(-1, (layer.num_heads, -1)).split([layer.qk_nope_head_dim, 64], -1)
        latent, k_rope = project(x, layer.kv_a_proj_with_mqa).split([512, 64], -1)
        if self.angles:
            options = {"positions": pages.positions[position], "interleaved": True}
            q_rope, k = mg.rotary_embedding_qk(q_rope, k_rope[:, :, None], *self.angles, **options)
            k_rope = k[:, :, 0]
        row = torch.cat([norm(latent, layer.kv_a_layernorm), k_rope], -1)
        slots = pages.slots[position]
        mg.append_to_latent_cache(row, self.cache, slot_mapping=slots, **self.writing)
        q = torch.cat([by_head(q, self.keys), q_rope], -1)
        out = mg.mla_attention(
            q, self.cache, pages.table, pages.lengths[position], scale=layer.scaling, **self.reading
        )
        return by_head(out, self.values.mT).flatten(2)

    def __call__(self, x, position):
        return project(self.heads(x, position), self.layer.o_proj)

    def stored(self, latent, k_rope):
        """What a float8 cache holds for these, after a check that it is their rounding.

        A reference goes on from there, since a last bit may decide a rounding of 6%.
        """
        cache = self.cache.cpu().flatten(0, 1)
        if cache.dtype == torch.uint8:
            codes, scales, rope = (x.contiguous() for x in cache.split([512, 16, 128], -1))
            scales = scales.view(torch.float32).repeat_interleave(128, -1)
            values = codes.view(torch.float8_e4m3fn).float() * scales
            rows = torch.cat([values, rope.view(torch.bfloat16).float()], -1)
        else:
            rows = cache.float() * self.writing["scale"].item()
        parts = rows[self.pages.slots[..., 0].T.cpu()].to(latent.dtype).split([512, 64], -1)
        assert_close(parts, [latent, k_rope], 2**-4)
        return parts


def gate_and_up(mlp):
    return torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])


def dense_mlp(mlp):
    gate_up = gate_and_up(mlp)
    return lambda x: mg.mlp(x, gate_up, mlp.down_proj.weight, layout="concat")


def with_shared(experts, shared):
    """The experts' weights and then the shared one's, which if n times as wide makes n experts."""
    width = experts.down_proj.shape[-1]
    parts = [x.weight.unflatten(0, (-1, width)) for x in (shared.gate_proj, shared.up_proj)]
    return (
        torch.cat([experts.gate_up_proj, torch.cat(parts, 1)]),
        torch.cat([experts.down_proj, torch.stack(shared.down_proj.weight.split(width, 1))]),
    )


def in_mxfp4(*weights):
    """The model gets the weights as they are rounded."""
    packed = [mg.quantize_weight(weight.contiguous(), "mxfp4") for weight in weights]
    for weight, rounded in zip(weights, packed, strict=True):
        weight.copy_(mg.dequantize_weight(rounded, weight.dtype))
    return packed


def sigmoid_route(x, router):
    return mg.route(
        mg.linear(x, router.weight),
        router.top_k,
        scoring="sigmoid",
        bias=router.e_score_correction_bias,
        groups=router.num_group,
        top_groups=router.topk_group,
        scale=router.routed_scaling_factor,
    )


def deepseek_mlp(block):
    """Dense, or with DeepSeek-V3's experts."""
    if not hasattr(block, "experts"):
        return dense_mlp(block)
    gate_up, down = with_shared(block.experts, block.shared_experts)
    ones = down.new_ones(BATCH, 1, block.config.n_shared_experts)

    def layer(x):
        weights, ids = sigmoid_route(x, block.gate)
        return mg.moe(x, gate_up, down, ids, weights, shared_weights=ones)

    return layer
