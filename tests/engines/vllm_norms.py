"""vLLM's RMSNorm layers, on the providers that its own configuration chooses."""

from contextlib import contextmanager
from functools import partial
from importlib import import_module

import torch

from cases.rowwise import norm_reference
from engines import vllm_platform
from engines.in_vllm import Settings
from engines.scenario import Scenario, normal_on

DISTRIBUTION = "vllm"
LAYERS = "vllm.model_executor.layers.layernorm"
REAL = [LAYERS, "vllm.ir*", "vllm.compilation.passes.ir.[lu]*"]
STAND_INS = {
    "vllm.compilation.passes.vllm_inductor_pass": {
        "VllmInductorPass": type(
            "Pass", (), {"pass_name": "", "__init__": lambda *_: None, "time_and_log": lambda f: f}
        )
    }
}


def priorities(**given):
    """As vLLM completes them for Inductor, its default."""
    kernel = import_module("vllm.config.kernel")
    config = kernel.KernelConfig(ir_op_priority=kernel.IrOpPriorityConfig(**given))
    engine = Settings(model_config=None, parallel_config=Settings())
    engine.compilation_config = Settings(backend="inductor")
    config.set_platform_defaults(engine)
    return config.ir_op_priority


@contextmanager
def loaded():
    with vllm_platform.loaded("norms", REAL, STAND_INS):
        for name in ("rms_norm", "fused_add_rms_norm"):
            getattr(import_module("vllm.ir").ops, name).set_default(getattr(priorities(), name))
        yield


@contextmanager
def native():
    ir = import_module("vllm.ir")
    with (
        ir.ops.rms_norm.set_priority(["native"]),
        ir.ops.fused_add_rms_norm.set_priority(["native"]),
        ir.enable_torch_wrap(False),
    ):
        yield


def make_layer(kind, size, dtype, device, **options):
    layer = getattr(import_module(LAYERS), kind)(size, 1e-5, **options).to(device, dtype)
    layer.weight.copy_(normal_on(device)(size))
    return layer


def scenario(kind, has_residual, sizes, device, heads=None):
    """With `heads`, the rows are those of q in a projection of q, k and v. The engine's own kernel
    is what Inductor makes of its native form."""
    normal, size = normal_on(device, device), sizes.hidden // (heads or 1)
    layer = make_layer(kind, size, sizes.dtype, device)
    x, residual = normal(2, sizes.rows, sizes.hidden, dtype=sizes.dtype)
    if heads:
        x = normal(sizes.rows, 2 * heads, size, dtype=sizes.dtype)[:, :heads]
    given = (x, residual) if has_residual else (x,)
    options = {"compile_threads": 1}
    compiled = torch.compile(layer.forward_native, dynamic=False, fullgraph=True, options=options)

    def ours():
        return layer(*given)

    def theirs():
        with native():
            return compiled(*given)

    def expected():
        offset = float(kind == "GemmaRMSNorm")
        call = {"residual": residual if has_residual else None, "weight_offset": offset}
        return norm_reference(x, layer.weight, centred=False, eps=1e-5, **call)

    return Scenario(ours, theirs, expected, [])


SCENARIOS = {
    "plain": partial(scenario, "RMSNorm", False),
    "residual": partial(scenario, "RMSNorm", True),
    "gemma_residual": partial(scenario, "GemmaRMSNorm", True),
    "gemma_heads": partial(scenario, "GemmaRMSNorm", False, heads=16),
}
