"""vLLM's experts, in 16 bits or in blocks of float8. They extend its Triton ones, whose weights
they read as they are, and which serve a layer that proves to need more than its settings said."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8Static128BlockSym,
)

import merganser.torch as mg
from merganser.integrations._plugins import decline, say
from merganser.integrations.vllm._hooks import around_platform, replace_layer

_SCHEMES = ((None, None), (kFp8Static128BlockSym, kFp8Dynamic128Sym))


def _gate(activation: Any, config: Any) -> dict[str, Any] | None:
    """The options of `moe` that give this activation, if any do."""
    limit = config.clamp_limit
    if limit is not None and limit <= 0:
        return None
    situ = config.activation_situ_beta, config.activation_situ_linear_beta
    match activation.value, config.alpha, config.beta, limit:
        case "silu", 1, 0, _:
            return {"activation": "silu", "gate_limit": limit}
        case "gelu" | "gelu_tanh" as name, 1, 0, None:
            return {"activation": name}
        case "situ", 1, 0, None if situ == (4, 25):
            return {"activation": "situ"}
        case "swigluoai", 1 | 1.702, 0 | 1, None | 7:  # vLLM's kernel has these built in.
            return {"activation": "swiglu_oai", "gate_layout": "interleaved"}
        case "swigluoai_uninterleave", 1.702, 1, _ if limit:
            return {"activation": "swiglu_oai", "gate_limit": limit}
    return None


def _refusals(moe: Any, scheme: tuple[Any, Any]) -> Iterator[str]:
    parallel, sizes = moe.moe_parallel_config, (moe.hidden_dim, moe.intermediate_size_per_partition)
    if scheme not in _SCHEMES:
        yield "the plug-in needs float8 weights to be in blocks of 128 x 128"
    if moe.in_dtype not in (torch.bfloat16, torch.float16):
        yield f"the plug-in needs a 16-bit model, got {moe.in_dtype}"
    multiple = 8 if scheme[0] is None else 128
    if any(size % multiple for size in sizes):
        yield f"the plug-in needs sizes that are multiples of {multiple}, got {sizes}"
    gate = ApplyMoEActivationConfig.from_configs(moe, FUSED_MOE_UNQUANTIZED_CONFIG)
    if _gate(moe.activation, gate) is None:
        yield f"the plug-in has no {moe.activation.value} with {gate}"
    if moe.is_lora_enabled:
        yield "the plug-in does not apply LoRA"
    if parallel.dp_size > 1 or parallel.use_all2all_kernels or parallel.use_passthrough_all2all:
        yield "the plug-in does not take tokens from other ranks"


class MerganserExperts(TritonExperts):
    @staticmethod
    def is_supported_config(
        cls: Any, moe: Any, weight_key: Any, activation_key: Any, activation_format: Any
    ) -> Any:
        if refusal := next(_refusals(moe, (weight_key, activation_key)), None):
            return False, refusal
        return TritonExperts.is_supported_config(
            cls, moe, weight_key, activation_key, activation_format
        )

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def workspace_shapes(self, *sizes: Any) -> Any:
        return (0,), (0,), super().workspace_shapes(*sizes)[2]

    def _late_refusals(self, call: dict[str, Any]) -> Iterator[str]:
        """What a model may set once its layers are built."""
        if self.post_gemm2_hook is not None or self.defer_finalize:
            yield "the plug-in does not keep each expert's result apart"
        if any(getattr(call[name], "_vllm_is_uva_offloaded", False) for name in ("w1", "w2")):
            yield "the plug-in does not read weights from the host's memory"
        if _gate(call["activation"], self.activation_config) is None:
            yield f"the plug-in has no {call['activation'].value} with {self.activation_config}"

    def _apply_triton(self, call: dict[str, Any]) -> Any:
        x = call["hidden_states"]
        count, *sizes = self.moe_problem_size(x, call["w1"], call["w2"], call["topk_ids"])
        rest = call["global_num_experts"], count, call["expert_tokens_meta"], call["activation"]
        first, second, _ = super().workspace_shapes(*sizes, *rest)
        workspaces = {"workspace13": x.new_empty(first), "workspace2": x.new_empty(second)}
        return super().apply(**call | workspaces)

    def apply(self, **call: Any) -> Any:
        if refusal := next(self._late_refusals(call), None):
            decline("vllm", refusal, "Triton experts")
            return self._apply_triton(call)
        say("vllm runs its experts on Merganser")
        ids, weights = call["topk_ids"], call["topk_weights"]
        if call["expert_map"] is not None:  # It has -1 for other ranks' experts.
            ids = call["expert_map"][ids].masked_fill_(ids < 0, -1)
        if call["apply_router_weight_on_input"]:  # vLLM has done that.
            weights = torch.ones_like(weights)
        options: dict[str, Any] = {
            "gate_up_scale": self.w1_scale,
            "down_scale": self.w2_scale,
            "gate_up_bias": self.w1_bias,
            "down_bias": self.w2_bias,
            **(_gate(call["activation"], self.activation_config) or {}),
        }
        x, out = call["hidden_states"], call["output"]
        mg.moe(x, call["w1"], call["w2"], ids, weights, out=out, **options)
        return None


class MerganserUnquantizedFusedMoEMethod(UnquantizedFusedMoEMethod):
    """vLLM asks its platform for back ends only if the weights are quantised."""

    unquantized_backend: Any

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        if moe.moe_backend != "auto" or self.unquantized_backend is UnquantizedMoeBackend.NONE:
            return  # The user has named a back end, or the layer is about to be quantised.
        ours = MerganserExperts
        supported, reason = ours.is_supported_config(ours, moe, None, None, moe.activation_format)
        if supported:
            self.unquantized_backend, self.experts_cls = UnquantizedMoeBackend.TRITON, ours
        else:
            decline("vllm", reason, "experts")


def _backends(own: Any) -> dict[str, Any]:
    return {**own(), "merganser": MerganserExperts}


def register() -> None:
    replace_layer(MerganserUnquantizedFusedMoEMethod)
    around_platform("get_moe_backends", _backends)
