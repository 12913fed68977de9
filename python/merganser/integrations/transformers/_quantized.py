"""Finds the modules that transformers leaves for a quantised checkpoint, and packs them."""

from collections.abc import Callable
from importlib import import_module
from itertools import chain
from typing import Any

import torch

import merganser.torch as mg
from merganser import QuantizedWeight, checkpoints
from merganser.integrations.transformers._modules import (
    Module,
    forward_name,
    has_hooks,
    has_own_forward,
    is_from,
    is_offloaded,
)
from merganser.integrations.transformers._packed import PackedBlock, PackedExperts, PackedLinear
from merganser.integrations.transformers._support import half_refusal, log_once

# GPTQModel's layers that keep a checkpoint's layout. Others shuffle it, some to the same shapes.
_GPTQ = ("torch", "tritonv2", "torch_fused", "torch_aten_kernel")
_AWQ = ("awq_torch", "awq_gemm", "awq_gemm_triton", "torch_fused_awq", "awq_torch_aten_kernel")
_QUANTISERS_FORWARDS = ("quantized_forward", "mlp_forward")


def _require(holds: Any, reason: str | None) -> None:
    if not holds:
        raise NotImplementedError(reason)


def _tensors(module: Module) -> dict[str, torch.Tensor]:
    named = chain(module._parameters.items(), module._buffers.items())
    return {name: x.detach() for name, x in named if x is not None}


def _check(module: Module, dtype: torch.dtype) -> None:
    """Packing cannot be undone, so whatever might need the old module keeps it."""
    if hasattr(module, "quantization_scheme"):
        _require(_is_compressed(module), "it is not compressed, as after a first forward pass")
    _require(not has_hooks(module) and not hasattr(module, "_is_hooked"), "it is hooked or sharded")
    is_held = isinstance(module._parameters, dict) and not is_offloaded(module)
    _require(is_held, "its weights are offloaded")
    code = getattr(getattr(module, forward_name(module)), "__code__", None)
    is_usual = has_own_forward(module) or getattr(code, "co_name", "") in _QUANTISERS_FORWARDS
    _require(is_usual, "something else has replaced its forward")
    for x in _tensors(module).values():
        _require(type(x) is torch.Tensor, "it is hooked or sharded")
        _require(not x.is_meta, "its weights are not loaded")
        _require(not (reason := half_refusal(x.device, dtype)), reason)


def _pack(arguments: dict[str, Any], *shape: int) -> QuantizedWeight:
    weight = mg.pack_weight(**arguments)
    _require(weight.shape == shape, "its tensors are not of the layer's size")
    return weight


def _linear(layer: Module, arguments: dict[str, Any]) -> PackedLinear:
    _require(not layer._modules, "it has modules of its own")
    order = arguments.pop("permute_x_by", None)
    weight = _pack(arguments, layer.out_features, layer.in_features)
    return PackedLinear(weight, layer.bias, order)


def _from_gptqmodel(layer: Module, dtype: torch.dtype) -> Module:
    kind = getattr(layer, "QUANT_TYPE", None)
    _require(
        kind in _GPTQ + _AWQ,
        f"{type(layer).__name__} has a layout of its own: load the model with a torch backend",
    )
    _require(getattr(layer, "linear_mode", None) is None, "it has run, and may have a new layout")
    extras = (getattr(layer, x, None) for x in ("adapter", "online_full_had", "online_partial_had"))
    _require(not any(extras), "it has an adapter or a rotation inside")
    if kind in _AWQ:
        return _linear(layer, checkpoints.from_awq(_tensors(layer), ""))
    # Whatever the checkpoint's version, loading has converted the zero points for such a layer.
    _require(getattr(layer, "REQUIRES_FORMAT_V2", False), "its zero points' version is unknown")
    return _linear(layer, checkpoints.from_gptq(_tensors(layer), "", version=2))


def _is_compressed(module: Module) -> bool:
    return bool(getattr(module, "quantization_status", None) == "compressed")


def _from_compressed_tensors(layer: Module, dtype: torch.dtype) -> Module:
    scheme = layer.quantization_scheme
    _require(not scheme.output_activations, "it quantises its output")
    options = {name: getattr(scheme.weights, name) for name in ("num_bits", "block_structure")}
    packed = _linear(layer, checkpoints.from_compressed_tensors(_tensors(layer), "", **options))
    if scheme.input_activations:
        packed.operators = "linear, on an input that is no longer quantised"
        log_once("[transformers] packed layers do not quantise their inputs, as the model's did")
    return packed


def _unswizzled(x: Any) -> torch.Tensor:
    """One of Triton's tensors, read as transformers reads it to save it."""
    data: torch.Tensor = x.storage.layout.unswizzle_data(x.storage.data)
    return data.mT


def _from_gpt_oss(block: Module, dtype: torch.dtype) -> Module:
    experts = block.experts
    _check(experts, dtype)
    _require(experts.alpha == 1.702, "its gate's alpha is not 1.702")
    width, hidden = experts.hidden_size, experts.intermediate_size
    weights = []
    for name, shape in (("gate_up_proj", (2 * hidden, width)), ("down_proj", (width, hidden))):
        precision = getattr(experts, f"{name}_precision_config")
        _require(precision, "its weights are not loaded")
        codes, scales = _unswizzled(getattr(experts, name)), _unswizzled(precision.weight_scale)
        arguments = {"codes": codes, "scales": scales, "format": "mxfp4"}
        weights.append(_pack(arguments, block.router.num_experts, *shape))
    packed = PackedExperts(weights[0], weights[1], experts)
    _succeed(experts, packed)
    return PackedBlock(block.router, packed)


def _packer(module: Module) -> Callable[[Module, torch.dtype], Module] | None:
    if hasattr(module, "qweight") and type(module).__name__.endswith("Linear"):
        return _from_gptqmodel
    scheme = getattr(module, "quantization_scheme", None)
    if type(module) is torch.nn.Linear and getattr(scheme, "weights", None):
        return _from_compressed_tensors
    experts = type(module._modules.get("experts"))
    is_known = is_from("transformers", experts) and is_from("transformers", type(module))
    return _from_gpt_oss if is_known and experts.__name__ == "Mxfp4GptOssExperts" else None


def _succeed(old: Module, new: Module) -> None:
    new.training = old.training
    if hook := vars(old).get("_hf_hook"):
        import_module("accelerate.hooks").add_hook_to_module(new, hook)
    # Bound methods keep it in a cycle, which would hold its weights until a collection.
    old.__dict__.clear()
    torch.nn.Module.__init__(old)


def pack(model: Module, dtype: torch.dtype) -> dict[Module, str]:
    """Replaces what it can, a layer at a time, and returns the reason for each of the others."""
    reasons: dict[Module, str] = {}
    successors: dict[Module, Module] = {}  # An adapter may hold a layer under two names.
    for parent in list(model.modules()):
        for name, module in list(parent._modules.items()):
            if module not in successors and module is not None and (packer := _packer(module)):
                try:
                    _check(module, dtype)
                    successors[module] = packer(module, dtype)
                except (NotImplementedError, ValueError) as error:
                    reasons[module._modules.get("experts", module)] = str(error)
                else:
                    _succeed(module, successors[module])
            if module in successors:
                setattr(parent, name, successors[module])
    for module in model.modules():
        # compressed-tensors' hook would only convert the model's devices and offloading to its own.
        if "ct_decompress_hook" in vars(module) and not any(map(_is_compressed, module.modules())):
            vars(module).pop("ct_decompress_hook").remove()
    return reasons
