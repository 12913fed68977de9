"""vLLM's modular kernel of experts, put together by its own oracles."""

from contextlib import contextmanager
from functools import partial
from importlib import import_module
from unittest import mock

import torch

from engines import experts, vllm_platform
from engines.in_vllm import CONTEXT, Settings

DISTRIBUTION = "vllm"
MOE = "vllm.model_executor.layers.fused_moe"
QUANT = "vllm.model_executor.layers.quantization"
REAL = [
    *(f"{MOE}.{x}" for x in ("activation", "config", "modular_kernel", "fused_moe", "utils")),
    *(f"{MOE}.{x}" for x in ("*fused_moe_method", "fused_moe_method_base", "all2all_utils")),
    *(f"{MOE}.{x}" for x in ("topk_weight_and_reduce", "moe_output", "prepare_finalize.no_dp_ep")),
    *(f"{MOE}.oracle.{x}" for x in ("base", "unquantized", "fp8")),
    *(f"{MOE}.experts.{x}" for x in ("triton_moe", "lora_experts_mixin")),
]


def moe(name):
    return import_module(f"{MOE}.{name}")


def replace_parameter(layer, name, value):
    setattr(layer, name, value)


STAND_INS = {
    MOE: {"get_config": lambda: None},
    f"{MOE}.moe_align_block_size": {"moe_align_block_size": experts.aligned},
    f"{MOE}.prepare_finalize": {
        "make_moe_prepare_and_finalize_no_dp_ep": lambda _: moe(
            "prepare_finalize.no_dp_ep"
        ).MoEPrepareAndFinalizeNoDPEPModular()
    },
    f"{MOE}.experts.flashinfer_cutedsl_sm90_moe": {
        "FlashInferCuteDSLSm90Experts": Settings(is_supported_config=lambda *_: (False, "absent"))
    },
    f"{QUANT}.base_config": {
        "QuantizeMethodBase": type("Method", (), {"process_weights_after_loading": lambda *_: None})
    },
    f"{QUANT}.utils.fp8_utils": {"per_token_group_quant_fp8": experts.quantize},
    f"{QUANT}.utils.humming": {"prioritize_humming": list},
    "vllm.model_executor.utils": {"replace_parameter": replace_parameter},
    "vllm._custom_ops": {
        "moe_sum": experts.add_slots,
        "silu_and_mul_per_block_quant": experts.silu_and_quantize,
    },
}


@contextmanager
def loaded():
    with (
        vllm_platform.loaded("experts", REAL, STAND_INS),
        mock.patch.object(torch.ops._C, "silu_and_mul", experts.silu_and_mul, create=True),
    ):
        yield


def config_of(layer, activation="silu", **settings):
    config, (count, hidden, width) = moe("config"), layer.matrices[1].shape
    CONTEXT.config = Settings(device=layer.x.device, model_config=None)
    defaults = {
        "num_experts": count,
        "num_local_experts": count,
        "num_logical_experts": count,
        "experts_per_token": layer.ids.shape[1],
        "hidden_dim": hidden,
        "intermediate_size": width,
        "activation": moe("activation").MoEActivation(activation),
        "device": layer.x.device,
        "routing_method": config.RoutingMethodType.Renormalize,
        "moe_parallel_config": config.FusedMoEParallelConfig.make_no_parallel(),
        "in_dtype": layer.x.dtype,
        "has_bias": layer.biases[0] is not None,
        "max_num_tokens": 8192,
    }
    return config.FusedMoEConfig(**defaults | settings)


def choose_float8(config, weights="kFp8Static128BlockSym", tokens="kFp8Dynamic128Sym"):
    keys = vars(import_module(f"{QUANT}.utils.quant_utils"))
    return moe("oracle.fp8").select_fp8_moe_backend(config, keys[weights], keys[tokens])


def kernel_of(layer, config):
    """As vLLM's methods make it once the weights are loaded."""
    if layer.scales[0] is not None:
        backend, kind = choose_float8(config)
        oracle = moe("oracle.fp8")
        operands = *layer.scales, None, None, *layer.biases
        scales = oracle.make_fp8_moe_quant_config(backend, *operands, block_shape=[128, 128])
        return oracle.make_fp8_moe_kernel(scales, config, kind, backend)
    method = moe("unquantized_fused_moe_method").UnquantizedFusedMoEMethod(config)
    weights = Settings(moe_config=config, swiglu_alpha=None, swiglu_beta=None, swiglu_limit=None)
    weights.w13_weight, weights.w2_weight = layer.matrices
    weights.w13_bias, weights.w2_bias = layer.biases
    method.process_weights_after_loading(weights)
    return method.moe_kernel


def run(layer, kernel, expert_map=None, weigh_input=False):
    config = kernel.moe_config
    operands = layer.x, *layer.matrices, layer.weights, layer.ids
    return kernel.apply(*operands, config.activation, config.num_experts, expert_map, weigh_input)


def scenario(float8, sizes, device):
    layer = experts.Layer(sizes, device, float8)
    ours, theirs = (kernel_of(layer, config_of(layer, moe_backend=x)) for x in ("auto", "triton"))
    names = [type(kernel.fused_experts).__name__ for kernel in (ours, theirs)]
    assert names == ["MerganserExperts", "TritonExperts"]
    return layer.scenario(partial(run, layer, ours), partial(run, layer, theirs), layer.reference)


SCENARIOS = {"16_bits": partial(scenario, False), "float8": partial(scenario, True)}
