"""vLLM's delta-rule layers. They keep their weights, projections and pools, and change only what
lies between the projections."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

from merganser.integrations._plugins import decline, say
from merganser.integrations._rule import raw_gates
from merganser.integrations.vllm._batch import Core, Tokens
from merganser.integrations.vllm._hooks import replace_layer

_HALVES = (torch.bfloat16, torch.float16)
_LARGEST_HEAD = 128


def _refusals(layer: Any) -> Iterator[str]:
    if layer.cache_config.use_replayssm or getattr(layer, "use_recoverssm", False):
        yield "the plug-in does not keep the records of ReplaySSM or RecoverSSM"
    if envs.VLLM_BATCH_INVARIANT:
        yield "the plug-in does not offer VLLM_BATCH_INVARIANT"
    if getattr(layer, "beta_scale", 1) != 1:
        yield "the plug-in does not scale beta"
    if layer.model_config.dtype not in _HALVES:
        yield f"the plug-in needs a 16-bit model, got {layer.model_config.dtype}"
    if not {*layer.get_state_dtype()} <= {*_HALVES, torch.float32}:
        yield f"the plug-in needs pools of 16- or 32-bit floats, got {layer.get_state_dtype()}"
    if (size := max(layer.get_state_shape()[1][1:])) > _LARGEST_HEAD:
        yield f"the plug-in needs heads of at most {_LARGEST_HEAD}, got {size}"
    if not 2 <= (taps := layer.conv1d.weight.shape[-1]) <= 4:
        yield f"the plug-in needs a convolution of 2 to 4 taps, got {taps}"
    if isinstance(layer, QwenGatedDeltaNetAttention) and layer.activation not in ("silu", "swish"):
        yield f"the plug-in needs a convolution with silu, got {layer.activation}"


class _Layer(torch.nn.Module):
    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        refusal = next(_refusals(self), None)
        self.uses_merganser = refusal is None
        if refusal is None:
            say("vllm runs its delta-rule layers on Merganser")
        else:
            decline("vllm", refusal)


def _run(layer: Any, norm: Any, tokens: Tokens, out: torch.Tensor) -> None:
    batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if batch is None:
        return  # a run that only measures memory
    conv_pool, pool = layer.kv_cache[:2]
    core = Core(
        conv_pool.mT if is_conv_state_dim_first() else conv_pool,
        pool,
        layer.conv1d.weight.squeeze(1),
        layer.conv1d.bias,
        norm,
        raw_gates(layer.A_log, layer.dt_bias, getattr(layer, "gate_lower_bound", None)),
    )
    core.run(batch, tokens, out)


class _Kimi(_Layer):
    @eager_break_during_capture
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        if self.uses_merganser:
            _run(self, self.o_norm, Tokens(mixed_qkv, g1[0], beta[0], g2), core_attn_out[0])
        else:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)  # type: ignore[misc]


class MerganserKimiK3DeltaAttention(_Kimi, KimiK3DeltaAttention):
    pass


class MerganserKimiGatedDeltaNetAttention(_Kimi, KimiGatedDeltaNetAttention):
    pass


class MerganserQwenGatedDeltaNetAttention(_Layer, QwenGatedDeltaNetAttention):
    def _forward_core(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        if self.uses_merganser:
            _run(self, self.norm, Tokens(mixed_qkv, a, b, None), core_attn_out)
        else:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)

    def _forward_core_fused_norm(
        self,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        output_gate: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        if self.uses_merganser:
            _run(self, self.norm, Tokens(mixed_qkv, a, b, output_gate), core_attn_out)
        else:
            super()._forward_core_fused_norm(mixed_qkv, b, a, output_gate, core_attn_out)


def register() -> None:
    for ours in (
        MerganserKimiK3DeltaAttention,
        MerganserKimiGatedDeltaNetAttention,
        MerganserQwenGatedDeltaNetAttention,
    ):
        replace_layer(ours)
