"""vLLM with its own CUDA platform, through which it chooses norms, experts and attention."""

import dataclasses
import re
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from unittest import mock

import torch

from engines import in_vllm
from engines.loading import loading

REAL = [
    *(f"vllm.{x}" for x in ("envs", "plugins", "triton_utils", "triton_utils.[adt]*")),
    *(f"vllm.{x}" for x in ("platforms.cuda", "platforms.interface", "config.kernel")),
    "vllm.utils.math_utils",
    "vllm.model_executor.custom_op",
    "vllm.model_executor.layers.quantization.utils.quant_utils",
    "vllm.v1.attention.backends.registry",
]
IR_MODULES = {}


def field(default=dataclasses.MISSING, default_factory=dataclasses.MISSING, **_):
    return dataclasses.field(default=default, default_factory=default_factory)


def hopper():
    with mock.patch("torch.backends.cuda.enable_cudnn_sdp"):  # which the import turns off
        cuda = import_module("vllm.platforms.cuda")

    class Hopper(cuda.CudaPlatformBase):
        get_device_capability = classmethod(lambda *_, **__: cuda.DeviceCapability(9, 0))
        get_device_name = classmethod(lambda *_: "NVIDIA H100 80GB HBM3")
        is_integrated_gpu = classmethod(lambda *_: False)

    return Hopper()


@contextmanager
def operators():
    """PyTorch lets vLLM's be defined only once, so their modules are kept, less any provider."""
    sys.modules.update(IR_MODULES)
    registry = import_module("vllm.ir.op").IrOp.registry
    IR_MODULES.update({name: x for name, x in sys.modules.items() if name.startswith("vllm.ir")})
    with ExitStack() as stack:
        for operator in registry.values():
            stack.enter_context(mock.patch.dict(operator.impls))
            stack.enter_context(mock.patch.object(operator, "_priority_impls", []))
        yield


@contextmanager
def loaded(parts, real, stand_ins):
    modules = in_vllm.stand_ins()
    modules["vllm.utils.platform_utils"]["get_device_name_as_file_name"] = lambda: (
        "NVIDIA_H100_80GB_HBM3"
    )
    modules |= {
        "regex": {"compile": re.compile},
        "pydantic": {"Field": field},
        "vllm.config.utils": {"config": dataclasses.dataclass(kw_only=True)},
    }
    for name, contents in stand_ins.items():
        modules[name] = modules.get(name, {}) | contents
    packages = "vllm", "transformers", "regex", "pydantic"
    with loading(packages, [*REAL, *real], modules, "merganser.integrations.vllm", parts):
        import_module("vllm.platforms").current_platform = hopper()
        in_vllm.CONTEXT.config = in_vllm.Settings(model_config=None)
        with operators() if "vllm.ir*" in real else nullcontext():
            import_module("vllm.plugins").load_general_plugins()
            with torch.inference_mode():
                yield
