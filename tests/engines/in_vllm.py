"""vLLM's delta-rule layers, built by its own registry and fed by its own metadata builder."""

import logging
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch

from cases import convolution, kda
from engines.loading import absent, loading
from engines.scenario import SIZE, Scenario, gate_options, integers, normal_on

DISTRIBUTION = "vllm"
MAMBA = "vllm.model_executor.layers.mamba"
LAYERS = {
    "kimi_k3": ("vllm.models.kimi_k3.nvidia.kda", "KimiK3DeltaAttention"),
    "kimi_linear": (f"{MAMBA}.gdn.kimi_gdn_linear_attn", "KimiGatedDeltaNetAttention"),
    "qwen": (f"{MAMBA}.gdn.qwen_gdn_linear_attn", "QwenGatedDeltaNetAttention"),
}
REAL = [
    *(module for module, _ in LAYERS.values()),
    *(
        f"vllm.{x}"
        for x in ("envs", "plugins", "triton_utils", "triton_utils.[adt]*", "utils.math_utils")
    ),
    *(f"{MAMBA}.{x}" for x in ("gdn.base", "mamba_utils", "checkpoint", "kda_checkpoint")),
    *(f"{MAMBA}.ops.{x}" for x in ("causal_conv1d", "g*_initial_states", "scatter_states")),
    f"{MAMBA}.ops.gdn_prefill_conv",
    "vllm.model_executor.custom_op",
    "vllm.model_executor.warmup.jit_warmup*",
    "vllm.models.kimi_k3.nvidia.kda_metadata",
    "vllm.models.kimi_k3.nvidia.ops.kda_conv",
    "vllm.models.kimi_k3.nvidia.ops.third_party.kda*",
    "vllm.third_party.flash_linear_attention.ops*",
    "vllm.v1.attention.backend",
    "vllm.v1.attention.backends.gdn_attn",
    "vllm.v1.attention.backends.utils",
]
DRAFTS = 3
CONTEXT = SimpleNamespace(attn_metadata=None, config=None)


class Settings(SimpleNamespace):
    """Whatever is not given is off."""

    def __getattr__(self, name):
        return absent(name)


class Linear(torch.nn.Module):
    """Only the convolution's weight is ever read."""

    def __init__(self, input_size, output_size=0, *_, params_dtype=None, **options):
        super().__init__()
        rows = output_size if isinstance(output_size, int) else 0
        self.weight = torch.nn.Parameter(torch.empty(rows, input_size, dtype=params_dtype))
        self.weight.weight_loader = self.bias = self.quant_method = None


class Norm(torch.nn.Module):
    def __init__(self, size, eps, activation, norm_before_gate, **_):
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(torch.empty(size)), None
        self.eps, self.activation, self.norm_before_gate = eps, activation, norm_before_gate


class Logger(logging.Logger):
    info_once = warning_once = debug_once = logging.Logger.debug


class Workspace:
    def get_simultaneous(self, *specs):
        device = CONTEXT.config.device
        return [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in specs]


def to_device(values, device, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(device)


def state_dtype(cache_dtype, model_dtype):
    return model_dtype if cache_dtype == "auto" else getattr(torch, cache_dtype)


def stand_ins():
    capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    platform = Settings(
        is_cuda=lambda: True,
        is_cuda_alike=lambda: True,
        get_device_name=lambda *_: "NVIDIA",
        get_device_capability=lambda *_: SimpleNamespace(major=capability[0], minor=capability[1]),
        is_arch_support_pdl=lambda: False,
    )
    compilation = Settings(custom_ops=["all"], enabled_custom_ops=set(), disabled_custom_ops=set())
    linears = ("ColumnParallelLinear", "MergedColumnParallelLinear", "RowParallelLinear")
    return {
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils.importing": {"HAS_TRITON": True},
        "vllm.logger": {"init_logger": lambda name: Logger(name, logging.WARNING)},
        "vllm.config": {
            "get_current_vllm_config": lambda: CONTEXT.config,
            "get_cached_compilation_config": lambda: compilation,
        },
        "vllm.distributed": {
            "get_tensor_model_parallel_world_size": lambda: 1,
            "get_tensor_model_parallel_rank": lambda: 0,
            "divide": lambda a, b: a // b,
        },
        "vllm.forward_context": {"get_forward_context": lambda: CONTEXT},
        "vllm.model_executor.layers.layernorm": {"RMSNormGated": Norm},
        "vllm.model_executor.layers.linear": dict.fromkeys((*linears, "ReplicatedLinear"), Linear),
        f"{MAMBA}.abstract": {
            "MambaBase": type("MambaBase", (), {}),
            "get_mamba_num_speculative_blocks": lambda config: config.drafts,
            "get_kv_cache_checkpoint_alignment": lambda config: 64,
        },
        "vllm.utils.torch_utils": {
            "async_tensor_h2d": to_device,
            "get_kv_cache_torch_dtype": state_dtype,
            "STR_DTYPE_TO_TORCH_DTYPE": {"float32": torch.float32},
            "PIN_MEMORY": False,
            "np_to_pinned_tensor": torch.from_numpy,
        },
        "vllm.utils.gpu_sync_debug": {"gpu_sync_allowed": lambda *_, **__: torch.no_grad()},
        "vllm.utils.platform_utils": {"num_compute_units": lambda *_: 132},
        "vllm.v1.kv_cache_interface": {"MambaSpec": Settings},
        "vllm.v1.worker.workspace": {"current_workspace_manager": Workspace},
    }


@contextmanager
def loaded():
    with loading(("vllm", "transformers"), REAL, stand_ins(), "merganser.integrations.vllm"):
        import_module("vllm.plugins").load_general_plugins()
        yield


def engine_config(sizes, device, drafts=0, **cache):
    cache = {"mamba_cache_dtype": "auto", "mamba_ssm_cache_dtype": "float32"} | cache
    speculation = Settings(num_speculative_tokens=drafts, max_num_new_slots_for_drafting=0)
    return Settings(
        device=device,
        drafts=drafts,
        num_spec_tokens_for_verification=drafts,
        model_config=Settings(dtype=sizes.dtype),
        cache_config=Settings(enable_prefix_caching=True, **cache),
        speculative_config=speculation if drafts else None,
        scheduler_config=Settings(max_num_seqs=sizes.rows + 8, max_num_batched_tokens=8192),
        compilation_config=Settings(static_forward_context={}, max_cudagraph_capture_size=None),
        parallel_config=Settings(decode_context_parallel_size=1),
        quant_config=None,
        additional_config={
            f"{x}_backend": "triton" for x in ("gdn_prefill", "kda_prefill", "kda_decode")
        },
    )


def make_layer(name, sizes, config):
    """As a model does, by the engine's own class."""
    kimi = {"head_dim": SIZE, "num_heads": sizes.heads, "short_conv_kernel_size": 4}
    if name == "kimi_k3":
        kimi |= {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
    model = SimpleNamespace(
        hidden_size=8,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        linear_attn_config=kimi,
        linear_num_key_heads=sizes.heads // 2,
        linear_num_value_heads=sizes.heads,
        linear_key_head_dim=SIZE,
        linear_value_head_dim=SIZE,
        linear_conv_kernel_dim=4,
    )
    CONTEXT.config, (module, kind) = config, LAYERS[name]
    return getattr(import_module(module), kind)(model, config, prefix="layers.0").to(config.device)


def pools_in_pages(layer, slots, normal):
    """A page holds a slot of each pool."""
    shapes, dtypes = layer.get_state_shape(), layer.get_state_dtype()
    contents = [normal(slots, *s, dtype=dtype) for s, dtype in zip(shapes, dtypes, strict=True)]
    rows = [x.flatten(1).view(torch.uint8) for x in contents]
    parts = torch.cat(rows, 1).split([row.shape[1] for row in rows], 1)
    return [part.view(x.dtype).view(x.shape) for part, x in zip(parts, contents, strict=True)]


class Request(SimpleNamespace):
    """With `tokens` to run. It has `accepted` if they are a token and its drafts."""

    is_new, accepted, checkpoint = False, None, None


def requests_for(step, sizes):
    plain = [Request(tokens=1) for _ in range(sizes.rows)]
    drafted = [
        Request(tokens=DRAFTS + 1 - row % 4, accepted=1 + (row + 2) % 4)
        for row in range(sizes.rows)
    ]
    prompts = [Request(tokens=n, is_new=row == 1) for row, n in enumerate(sizes.prompts)]
    for request in prompts if step in ("checkpoints", "mixed") else ():
        request.checkpoint = (request.tokens - 1) // 64 * 64 or None
    mixed = [drafted[0], *prompts, *drafted[1:]]
    return {"decode": plain, "verify": drafted, "mixed": mixed}.get(step, prompts)


def metadata(layer, config, requests, table):
    """By the layer's own builder. A checkpoint goes to the last column of the table."""
    device = config.device
    boundaries = integers([0, *accumulate(r.tokens for r in requests)], "cpu")
    lengths = integers([r.tokens + 256 * (not r.is_new) for r in requests], "cpu")
    common = import_module("vllm.v1.attention.backend").CommonAttentionMetadata(
        query_start_loc=boundaries.to(device),
        query_start_loc_cpu=boundaries,
        seq_lens=lengths.to(device),
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(requests),
        num_actual_tokens=int(boundaries[-1]),
        max_query_len=max(r.tokens for r in requests),
        max_seq_len=int(lengths.max()),
        block_table_tensor=table.to(device),
        slot_mapping=None,
        is_prefilling=torch.tensor([r.accepted is None and r.tokens > 1 for r in requests]),
        mamba_prefill_checkpoints={
            row: (r.checkpoint, int(table[row, -1]))
            for row, r in enumerate(requests)
            if r.checkpoint
        },
    )
    builder = layer.get_attn_backend() if hasattr(layer, "get_attn_backend") else None
    builder = builder or import_module("vllm.v1.attention.backends.gdn_attn").GDNAttentionBackend
    builder = builder.get_builder_cls()(Settings(), [layer.prefix], config, torch.device(device))
    builder.mamba_aligned_state_indices = common.block_table_tensor
    accepted = integers([r.accepted or 1 for r in requests], device)
    drafts = integers([r.tokens - 1 if r.accepted else -1 for r in requests], "cpu")
    return builder.build(0, common, accepted, drafts)


def reference(layer, requests, table, qkv, g, beta, gate):
    """Each request by itself."""
    conv_pool, pool = (x.cpu().double() for x in layer.kv_cache)
    weight, heads = layer.conv1d.weight.cpu().squeeze(1), pool.shape[1]
    dims_first = conv_pool.shape[1] == len(weight)
    conv_pool = conv_pool.mT if dims_first else conv_pool
    options = gate_options(layer.A_log, layer.dt_bias, getattr(layer, "gate_lower_bound", None))
    pieces = (x.cpu().split([r.tokens for r in requests]) for x in (qkv, g, beta))
    outs = []
    for request, slots, x, *gates in zip(requests, table.tolist(), *pieces, strict=True):
        column, keep = (request.accepted or 1) - 1, not request.is_new
        window = conv_pool[slots[0], column : column + 3] * keep
        first, whole = pool[slots[column]] * keep, torch.cat([window, x])
        y = convolution.reference(x[None], weight, activation="silu", initial_state=window[None])[0]
        y = y.to(x.dtype).unflatten(-1, (-1, SIZE))
        inputs = *y[:, :, :-heads].chunk(2, 2), y[:, :, -heads:], *(x[None] for x in gates)
        stops = {slots[-1]: request.checkpoint} if request.checkpoint else {}
        if request.accepted:
            stops = dict(zip(slots, range(1, len(x) + 1), strict=False))
            conv_pool[slots[0], : len(whole) - 1] = whole[1:]
        else:
            stops[slots[0]] = len(x)
            for slot, stop in stops.items():
                conv_pool[slot, :3] = whole[stop : stop + 3]
        for slot, stop in stops.items():
            prefix = (x[:, :stop] for x in inputs)
            [out], [pool[slot]] = kda.reference(*prefix, initial_state=first[None], **options)
        outs.append(out)
    out = torch.cat(outs)
    if gate is not None:
        norm, gate = getattr(layer, "o_norm", None) or layer.norm, gate.cpu().double()
        opening = gate.sigmoid() * (1 if norm.activation == "sigmoid" else gate)
        out = torch.rms_norm(out, [SIZE], norm.weight.cpu().double(), norm.eps) * opening
    return [out, conv_pool.mT if dims_first else conv_pool, pool]


def scenario(name, step, sizes, device, fused_norm=False, **cache):
    normal, requests = normal_on(device), requests_for(step, sizes)
    config = engine_config(sizes, device, DRAFTS if step in ("verify", "mixed") else 0, **cache)
    layer = make_layer(name, sizes, config)
    for parameter in layer.parameters():
        parameter.copy_(normal(*parameter.shape) / 2)
    layer.dt_bias -= 3
    columns = config.drafts + 2
    table = 1 + torch.arange(len(requests) * columns, dtype=torch.int32).flip(0).view(-1, columns)
    layer.kv_cache = pools_in_pages(layer, table.numel() + 1, normal)
    batch = {layer.prefix: metadata(layer, config, requests, table)}

    # They are parts of one projection.
    tokens, heads = sum(r.tokens for r in requests), sizes.heads
    widths = [len(layer.conv1d.weight), heads * SIZE, heads]
    padding = -sum(widths) % 16
    projected = normal(tokens, sum(widths) + padding, dtype=sizes.dtype)
    qkv, gate, beta, _ = projected.split([*widths, padding], 1)
    gate = gate.unflatten(1, (heads, SIZE)) if name != "qwen" or fused_norm else None
    g = normal(tokens, *([heads] if name == "qwen" else [heads, SIZE]), dtype=sizes.dtype)
    out = normal(tokens, heads, SIZE, dtype=sizes.dtype)

    def run(ours):
        CONTEXT.attn_metadata, CONTEXT.config = batch, config
        with mock.patch.object(layer, "uses_merganser", ours):
            if name != "qwen":
                layer._forward(qkv, g[None], gate, beta[None], out[None])
            elif fused_norm:
                layer._forward_core_fused_norm(qkv, beta, g, gate, out)
            else:
                layer._forward_core(qkv, beta, g, out)
        return out

    assert layer.uses_merganser
    expected = partial(reference, layer, requests, table, qkv, g, beta, gate)
    return Scenario(partial(run, True), partial(run, False), expected, layer.kv_cache)


SCENARIOS = {
    **{
        f"{name}-{step}": partial(scenario, name, step)
        for name in LAYERS
        for step in ("prefill", "checkpoints", "decode", "verify", "mixed")
    },
    "qwen-verify_with_norm": partial(scenario, "qwen", "verify", fused_norm=True),
    "kimi_k3-decode_float32_windows": partial(
        scenario, "kimi_k3", "decode", mamba_cache_dtype="float32"
    ),
}
