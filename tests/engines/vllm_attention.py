"""vLLM's attention back ends, chosen by its own selector and fed by its own metadata builder."""

from functools import partial
from importlib import import_module
from types import SimpleNamespace

import torch

from cases import append
from cases.paged import reference
from engines import paged, vllm_platform
from engines.in_vllm import CONTEXT, Settings
from engines.scenario import SIZE, Scenario, normal_on, on_cpu

DISTRIBUTION = "vllm"
ATTENTION = "vllm.v1.attention"
REAL = [
    *(f"{ATTENTION}.{x}" for x in ("backend", "selector", "backends.triton_attn")),
    *(f"{ATTENTION}.ops.triton_{x}" for x in ("unified_attention", "attention_helpers")),
    f"{ATTENTION}.ops.triton_reshape_and_cache_flash",
    "vllm.v1.kv_cache_interface",
]


def resolve(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


class FlashAttentionBackend:
    """vLLM's first choice, which is compiled."""

    validate_configuration = staticmethod(lambda **_: [])
    full_cls_name = classmethod(lambda cls: (cls.__module__, cls.__name__))


STAND_INS = {
    "vllm.utils.import_utils": {"resolve_obj_by_qualname": resolve},
    "vllm.config.cache": {
        "is_known_kv_cache_dtype": lambda _: True,
        "get_kv_cache_dtype_handler": lambda _: None,
    },
    "vllm.distributed.parallel_state": {"get_dcp_world_size_and_rank": lambda _: (1, 0)},
    "vllm.config": {"get_current_vllm_config_or_none": lambda: None},
    f"{ATTENTION}.backends.flash_attn": {"FlashAttentionBackend": FlashAttentionBackend},
    f"{ATTENTION}.backends.utils": {"get_num_attention_heads_from_layers": lambda *_: None},
}
loaded = partial(vllm_platform.loaded, "attention", REAL, STAND_INS)


def choose(name=None, size=SIZE, dtype=torch.bfloat16, cache="auto", ranks=1, **layer):
    backends = import_module(f"{ATTENTION}.backends.registry").AttentionBackendEnum
    CONTEXT.config = Settings(
        **dict.fromkeys(("cache_config", "kv_transfer_config", "speculative_config")),
        model_config=None,
        attention_config=Settings(backend=name and backends[name]),
        parallel_config=Settings(
            prefill_context_parallel_size=1, decode_context_parallel_size=ranks
        ),
    )
    return import_module(f"{ATTENTION}.selector").get_attn_backend(size, dtype, cache, **layer)


def metadata(backend, batch, queries, tokens, sizes, device):
    config = Settings(
        model_config=Settings(get_num_attention_heads=lambda _: sizes.heads, rswa_window=None),
        scheduler_config=Settings(max_num_seqs=256),
        compilation_config=Settings(cudagraph_mode=None),
        speculative_config=Settings(num_speculative_tokens=3),
    )
    spec = Settings(block_size=paged.PAGE, num_kv_heads=paged.key_heads(sizes), head_size=SIZE)
    common = import_module(f"{ATTENTION}.backend").CommonAttentionMetadata(
        query_start_loc=batch.tables["cu_seqlens_q"],
        query_start_loc_cpu=batch.tables["cu_seqlens_q"].cpu(),
        seq_lens=batch.tables["kv_lens"],
        num_reqs=len(queries),
        num_actual_tokens=tokens,
        max_query_len=max(queries),
        max_seq_len=int(batch.tables["kv_lens"].max()),
        block_table_tensor=batch.tables["page_table"],
        slot_mapping=batch.slots,
    )
    return backend.get_builder_cls()(spec, [], config, torch.device(device)).build(0, common)


class Step:
    """Of one layer. A graph's `padding` is requests with no tokens, and tokens with no slot."""

    def __init__(self, step, sizes, device, cache="auto", padding=0, heads_first=False, **options):
        normal, heads, key_heads = normal_on(device, device), sizes.heads, paged.key_heads(sizes)
        queries = [*paged.queries_for(step, sizes), *[0] * padding]
        self.batch, self.count = paged.batch(queries, sizes, device), sum(queries)
        self.slots = torch.nn.functional.pad(self.batch.slots, (0, padding), value=-1)
        # A piecewise graph has more rows still, which the metadata does not count.
        qkv = normal(self.count + 2 * padding, heads + 2 * key_heads, SIZE, dtype=sizes.dtype)
        qkv[self.count :] = torch.nan
        self.qkv = qkv.split([heads, key_heads, key_heads], 1)
        self.out = torch.zeros_like(self.qkv[0], memory_format=torch.contiguous_format)

        dtype = torch.float8_e4m3fn if cache == "fp8" else sizes.dtype
        self.pool = normal(self.batch.pages, paged.PAGE, key_heads, 2 * SIZE, dtype=dtype)
        self.pool = self.pool.transpose(1, 2)
        self.pool = self.pool.contiguous() if heads_first else self.pool
        self.cache = self.pool.view(torch.uint8) if cache == "fp8" else self.pool
        scales = [torch.tensor(x, device=device) for x in (0.5, 2.0)]
        self.layer = SimpleNamespace(_k_scale=scales[0], _v_scale=scales[1], use_mm_prefix=True)
        self.scales = {"k_scale": 0.5, "v_scale": 2.0} if cache == "fp8" else {}

        self.options = {"alibi_slopes": None, "sliding_window": None} | options
        if options.get("sinks"):
            self.options["sinks"] = normal(heads) + 3
        backends = [choose(name, SIZE, sizes.dtype, cache) for name in (None, "TRITON_ATTN")]
        assert backends[0].get_name() == "MERGANSER"
        self.ours, self.theirs = (
            x.get_impl_cls()(heads, SIZE, 0.1, key_heads, kv_cache_dtype=cache, **self.options)
            for x in backends
        )
        self.metadata = metadata(backends[0], self.batch, queries, len(self.slots), sizes, device)

    def append(self, impl):
        impl.do_kv_cache_update(self.layer, *self.qkv[1:], self.cache, self.slots)

    def run(self, impl):
        self.append(impl)
        impl.forward(self.layer, *self.qkv, self.cache, self.metadata, output=self.out)
        return self.out[: self.count]

    def expected(self):
        q, k, v = (x[None, : self.count].cpu() for x in self.qkv)
        tables, options = on_cpu(self.batch.tables), on_cpu(self.options)
        caches = self.pool.cpu().transpose(1, 2).chunk(2, -1)
        caches = append.append_reference(k, v, *caches, **self.scales, **tables)
        window = options["sliding_window"] and options["sliding_window"] - 1
        call = {"softcap": options.get("logits_soft_cap"), "sinks": options.get("sinks")}
        [out] = reference(q, *caches, **tables, **self.scales, **call, scale=0.1, window=window)
        return [out[0], torch.cat(caches, -1).transpose(1, 2)]


def scenario(step, sizes, device, **options):
    """It appends and attends."""
    step = Step(step, sizes, device, **options)
    ours, theirs = (partial(step.run, impl) for impl in (step.ours, step.theirs))
    return Scenario(ours, theirs, step.expected, [step.pool])


SCENARIOS = {
    **{step: partial(scenario, step) for step in ("decode", "verify", "prefill")},
    "float8-decode": partial(scenario, "decode", cache="fp8", padding=2),
    "options-prefill": partial(
        scenario, "prefill", heads_first=True, sliding_window=20, logits_soft_cap=2.0, sinks=True
    ),
}
