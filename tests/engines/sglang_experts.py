"""SGLang's Triton runner of experts, hooked by its own plug-in loader."""

from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

from engines import experts, in_sglang
from engines.in_vllm import Settings
from engines.loading import loading

DISTRIBUTION = "sglang"
RUNNER = "sglang.srt.layers.moe.moe_runner"
FUSED = f"{RUNNER}.triton_utils.fused_moe"
REAL = [
    *(f"sglang.srt.{x}" for x in ("environ", "plugins*")),
    *(f"{RUNNER}.{x}" for x in ("base", "triton", "triton_utils", "triton_utils.fused_moe*")),
    *(f"sglang.kernels.{x}" for x in ("numerics", "ops.moe.fused_moe_triton_kernels")),
]


def stand_ins():
    modules = in_sglang.stand_ins()
    modules["sglang.srt.utils"] |= {
        "get_device_capability": lambda: (9, 0),
        "get_device_name": lambda: "NVIDIA H100 80GB HBM3",
        "is_sm90_supported": lambda: True,
    }
    modules["sglang.kernels.jit.utils"] = {"is_arch_support_pdl": lambda: True}
    execution = Settings(moe=Settings(enable_fused_moe_sum_all_reduce=False))
    return modules | {
        "sglang.srt.runtime_context": {"get_exec": lambda: execution},
        "sgl_kernel": {"moe_sum_reduce": experts.add_slots},
        "sglang.kernels.ops.activation.activation": {
            "silu_and_mul": lambda z, out, **_: experts.silu_and_mul(out, z)
        },
        "sglang.kernels.ops.quantization.fp8_kernel": {
            "sglang_per_token_group_quant_fp8": experts.quantize
        },
        "sglang.srt.distributed.device_communicators.pynccl_allocator": {
            "use_symmetric_memory": lambda *_, **__: nullcontext()
        },
        "sglang.srt.layers.moe.utils": {
            "get_moe_padding_size": lambda _: 0,
            "MoeA2ABackend": str,
            "MoeRunnerBackend": str,
        },
        "sglang.srt.layers.moe.token_dispatcher.standard": {
            "StandardCombineInput": SimpleNamespace
        },
        f"{RUNNER}.triton_utils.moe_align_block_size": {"moe_align_block_size": experts.aligned},
    }


@contextmanager
def loaded(parts="experts"):
    packages = "sglang", "sgl_kernel", "msgspec"
    with loading(packages, REAL, stand_ins(), "merganser.integrations.sglang", parts):
        import_module("sglang.srt.plugins").load_plugins()
        yield


def run(layer, quant=(), **settings):
    """As `MoeRunner` does."""
    base, (count, _, _) = import_module(f"{RUNNER}.base"), layer.matrices[1].shape
    settings = {"num_experts": count, "num_local_experts": count, "inplace": False} | settings
    config = base.MoeRunnerConfig(**settings)
    weights = {"b13": layer.biases[0], "b2": layer.biases[1]}
    if layer.scales[0] is not None:
        weights |= {"w13_scale": layer.scales[0], "w2_scale": layer.scales[1], "use_fp8_w8a8": True}
        weights |= {"block_shape": [128, 128], "w2_block_shape": [128, 128]}
    info = import_module(f"{RUNNER}.triton").TritonMoeQuantInfo
    tokens = Settings(hidden_states=layer.x, hidden_states_pre_quant=None)
    tokens.topk_output = layer.weights, layer.ids, None
    fused = base.FusedOpPool.get_fused_func("none", "triton")
    return fused(tokens, info(*layer.matrices, **weights | dict(quant)), config).hidden_states


def scenario(float8, inplace, sizes, device):
    """In place, which is SGLang's default, each call starts with a copy of the tokens."""
    layer, module = experts.Layer(sizes, device, float8), import_module(FUSED)
    tokens = layer.x

    def ours():
        layer.x = tokens.clone() if inplace else tokens
        return run(layer, inplace=inplace)

    def theirs():
        with mock.patch.object(module, "fused_experts_impl", module.fused_experts_impl.__wrapped__):
            return ours()

    return layer.scenario(ours, theirs, partial(layer.reference, x=tokens))


SCENARIOS = {
    "16_bits": partial(scenario, False, False),
    "16_bits_in_place": partial(scenario, False, True),
    "float8_in_place": partial(scenario, True, True),
}
