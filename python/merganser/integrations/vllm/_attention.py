"""An attention back end for vLLM. It extends the Triton one, whose cache and metadata it reads as
they are, and which serves a layer or a batch that needs more than the selector was told."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionImpl

import merganser.torch as mg
from merganser.integrations._plugins import decline, say
from merganser.integrations.vllm._hooks import around_platform

_NAME = "MERGANSER"
_FLOAT8 = ("fp8", "fp8_e4m3")


class MerganserAttentionImpl(TritonAttentionImpl):
    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        self.supports_quant_query_input = False

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def _caches(self, layer: Any, kv_cache: torch.Tensor) -> dict[str, Any]:
        """From [pages, HK, page_size, 2 D]. Only a float8 cache has the layer's scales."""
        scales = {}
        if self.kv_cache_dtype in _FLOAT8:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k_cache, v_cache = kv_cache.transpose(1, 2).chunk(2, -1)
        return {"k_cache": k_cache, "v_cache": v_cache, **scales}

    def _refusals(self, layer: Any, query: torch.Tensor, batch: Any) -> Iterator[str]:
        if self.alibi_slopes is not None:
            yield "the plug-in has no ALiBi"
        if query.dtype not in MerganserAttentionBackend.supported_dtypes:
            yield f"the plug-in needs 16-bit queries, got {query.dtype}"
        if (
            batch.causal is not True
            or self.attn_type != AttentionType.DECODER
            or self.chunk_lookback > -1
            or batch.rswa_prefix_lens is not None
            or (batch.mm_prefix_range_tensor is not None and layer.use_mm_prefix)
        ):
            yield "the plug-in has only the causal mask and its sliding window"

    def do_kv_cache_update(
        self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any
    ) -> None:
        if self.attn_type != AttentionType.DECODER:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
            return
        count = len(slot_mapping)  # The tokens may be padded.
        caches = self._caches(layer, kv_cache)
        mg.append_to_cache(key[:count], value[:count], slot_mapping=slot_mapping, **caches)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: Any,
        value: Any,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> Any:
        batch = attn_metadata
        if batch is None:  # a run that only measures memory
            return output.fill_(0)
        refusal = next(self._refusals(layer, query, batch), None)
        if (
            output_scale is not None
            or output_block_scale is not None
            or output.dtype != query.dtype
        ):
            refusal = refusal or "the plug-in gives its result in the dtype of the queries"
        if refusal:
            decline("vllm", refusal, "Triton attention")
            given = layer, query, key, value, kv_cache, batch, output
            return super().forward(*given, output_scale, output_block_scale)

        # Even one token to a request is packed, since a graph may replay with other boundaries.
        count, requests, left = batch.num_actual_tokens, len(batch.seq_lens), self.sliding_window[0]
        mg.paged_attention(
            query[None, :count],
            **self._caches(layer, kv_cache),
            page_table=batch.block_table[:requests],
            kv_lens=batch.seq_lens,
            cu_seqlens_q=batch.query_start_loc[: requests + 1],
            scale=self.scale,
            window=None if left < 0 else left,
            softcap=self.logits_soft_cap or None,
            sinks=self.sinks,
            out=output[None, :count],
        )
        return output


class MerganserAttentionBackend(TritonAttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FLOAT8]

    @staticmethod
    def get_name() -> str:
        return _NAME

    @staticmethod
    def get_impl_cls() -> type[MerganserAttentionImpl]:
        return MerganserAttentionImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size in range(32, 257, 16)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type == AttentionType.DECODER)

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
            return "a 16-bit cache in another dtype than the model's not supported"
        return None

    @classmethod
    def _no(cls) -> bool:
        return False

    supports_non_causal = supports_mm_prefix = supports_rswa = supports_batch_invariance = _no


_PATH = f"{__name__}.{MerganserAttentionBackend.__name__}"


def _choose(own: Any, selected: Any, attn_selector_config: Any, num_heads: Any = None) -> Any:
    """A back end that the user or the model names stays."""
    if selected is None:
        settings = attn_selector_config._asdict()
        reasons = MerganserAttentionBackend.validate_configuration(
            device_capability=None, **settings
        )
        if not reasons:
            say("vllm runs its attention on Merganser")
            return _PATH
        decline("vllm", f"{reasons[0]} by the plug-in", "attention")
    return own(selected, attn_selector_config, num_heads)


def register() -> None:
    if _NAME not in AttentionBackendEnum.__members__:
        register_backend(_NAME, _PATH)
    around_platform("get_attn_backend_cls", _choose)
