"""Walks a model, and decides for each module."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter, signature, unwrap
from typing import Any

import torch
import transformers
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from merganser.integrations.transformers import (
    _attention,
    _decoding,
    _delta,
    _experts,
    _layers,
    _masks,
    _quantized,
    _support,
)
from merganser.integrations.transformers._families import Forward, kind_of
from merganser.integrations.transformers._hook import find_sequences
from merganser.integrations.transformers._modules import (
    NAME,
    Module,
    attention_layers,
    class_of,
    forward_name,
    has_own_forward,
    is_from,
    is_offloaded,
    is_ours,
    is_plain_linear,
)
from merganser.integrations.transformers._packed import Packed

AttentionInterface.register(NAME, _attention.attention)
AttentionMaskInterface.register(NAME, _masks.mask)
ExpertsInterface.register(NAME, _experts.experts)

_OLDEST, _NEWEST = (5, 17), (5, 27)
_FOREIGN = "something else has replaced its forward"
_TEXT_MODELS = ("Model", "TextModel")

Decision = tuple[str | None, str | None]
"""The operators that a module now runs, or why none. Neither, for a mere container."""


@dataclass
class Report:
    """What `patch` did. The keys are the names of `named_modules`, and "loss_function"."""

    replaced: dict[str, str] = field(default_factory=dict)
    """With the operators that each now runs."""
    left: dict[str, str] = field(default_factory=dict)
    """With the reason."""

    def __str__(self) -> str:
        lines = []
        for heading, modules in (("Replaced", self.replaced), ("Left", self.left)):
            counts = Counter((name.rpartition(".")[2], text) for name, text in modules.items())
            lines += [
                f"{heading}:",
                *(f"  {n} x {name}: {text}" for (name, text), n in counts.items()),
            ]
        return "\n".join(lines)


def _bind(module: Module, method: str, function: Callable[..., Any]) -> None:
    bound = partial(function, module)
    vars(bound)["__func__"] = function  # compressed-tensors wraps it as a method, to decompress.
    setattr(module, method, bound)
    module._replicate_for_data_parallel = partial(_replica, module)


def _replica(module: Module) -> Module:
    """DataParallel copies attributes as they are, which would leave ours bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, method in vars(module).items():
        if isinstance(method, partial) and method.args and method.args[-1] is module:
            setattr(replica, name, partial(method.func, *method.args[:-1], replica))
    return replica


def _place(module: Module) -> tuple[torch.device, torch.dtype]:
    """Where it would run now, by its largest weight."""
    weights = list(module.parameters()) or module.buffers()  # Packed ones are buffers.
    weight = max(weights, key=torch.numel, default=torch.empty(0))
    is_plain = weight.is_floating_point() and weight.element_size() > 1
    return weight.device, weight.dtype if is_plain else torch.bfloat16


def _is_unchanged(module: Module) -> bool:
    """Whether nothing else has replaced its forward, on it or on its class."""
    return has_own_forward(module) and is_from("transformers", type(module).forward)


def _keep_sequences_apart(module: Module) -> None:
    """For a delta layer that is left for good."""
    attribute = forward_name(module)
    if is_ours(present := getattr(module, attribute)):
        return
    if has_own_forward(module):
        _bind(module, attribute, _delta.own_layer)
    else:
        setattr(module, attribute, partial(_delta.each_alone, present))


def _replace_forward(module: Module, forward: Forward) -> Decision:
    present = getattr(module, forward_name(module))
    is_wrapped = is_ours(present) and present.func is _delta.each_alone
    reason = None
    if any(map(is_offloaded, module.modules())):
        reason = "its weights are offloaded"
    elif is_wrapped or not _is_unchanged(module):
        reason = _FOREIGN
    if not reason:
        _bind(module, forward_name(module), forward.function)
        reason = forward.refusal(module, *_place(module))
    elif forward.refusal is _delta.refusal:
        _keep_sequences_apart(module)
    return (None, reason) if reason else (forward.operators, None)


def _own_configs(modules: Iterable[Module]) -> None:
    """Transformers keeps the choice of attention and experts in a configuration, which other
    models may share."""
    copies: dict[int, Any] = {}
    for module in modules:
        for name, value in list(vars(module).items()):
            if isinstance(value, PreTrainedConfig):
                module.__dict__[name] = deepcopy(value, copies)


def _head_sizes(layer: Module) -> tuple[int, ...]:
    if hasattr(layer, "expand_kv"):
        return layer.qk_head_dim, layer.v_head_dim
    return (layer.head_dim,)


def _attention_refusal(model: Module) -> str | None:
    """Why a text model keeps the attention that it has."""
    name, layers = model.config._attn_implementation or "eager", attention_layers(model)
    if name == NAME:
        return None
    if kind_of(model)[0] not in _TEXT_MODELS:
        return "its model is a subclass"
    if any(kind_of(x)[0] != "Attention" or not _is_unchanged(x) for x in layers):
        return "something else has replaced the model's attention"
    eager = sys.modules[class_of(model).__module__].eager_attention_forward
    functions = ALL_ATTENTION_FUNCTIONS.get(name, eager), ALL_MASK_ATTENTION_FUNCTIONS.get(name)
    is_flash = name.startswith("flash_attention_")
    is_usual = is_flash or name in ("eager", "sdpa")
    if not is_usual or not all(is_from("transformers", x) for x in functions):
        return f"the model has chosen {name!r}"
    if any(x.attention_dropout for x in layers):
        return "attention has no dropout"
    if model.config.output_attentions:
        return "its weights are asked for"
    for layer in layers:
        device = _place(layer)[0]
        if is_flash and not _support.on_gpu(device):  # It may be bound for a card where ours loses.
            return f"the model has chosen {name!r}, and is not on a GPU yet"
        # Autocast may yet make up for float32.
        if reason := _support.attention_refusal(device, torch.bfloat16, *_head_sizes(layer)):
            return reason
    return None


def _experts_of(model: Module) -> list[Module]:
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


def _experts_refusal(model: Module) -> str | None:
    """Why a model keeps the experts' code that it has."""
    for layer in _experts_of(model):
        # A quantiser puts a class of its own in their place, with a registry of its own.
        if not class_of(layer).__module__.startswith("transformers.models."):
            return "the model's experts are quantised, or a subclass"
        name = layer.config._experts_implementation or "eager"
        is_usual = name in ("auto", "grouped_mm", "batched_mm")
        is_usual = is_usual and is_from("transformers", ALL_EXPERTS_FUNCTIONS[name])
        if not is_usual and name not in ("eager", NAME):
            return f"the model has chosen {name!r}"
        if reason := _experts.experts_refusal(layer, _place(layer)[0], torch.bfloat16):
            return reason
    return None


def _continuous_batching(before: str, model: Module, *positional: Any, **named: Any) -> Any:
    """It takes only transformers' attentions, so the model has its old one while a manager runs."""
    is_patched = model.config._attn_implementation == NAME
    if is_patched:
        model.set_attn_implementation(before)
    try:
        manager = type(model).init_continuous_batching(model, *positional, **named)
    except BaseException:
        if is_patched:
            model.set_attn_implementation(NAME)
        raise
    if is_patched:
        manager._original_attn_impl = NAME  # It puts that back when it stops.
    return manager


def _is_text_model(model: Module) -> bool:
    """Of a known family, or a subclass that hands its keywords on."""
    parameters = signature(type(model).forward).parameters.values()
    return (
        hasattr(model, "layers")
        and any(kind_of(parent)[0] in _TEXT_MODELS for parent in type(model).__mro__)
        and any(x.kind is Parameter.VAR_KEYWORD for x in parameters)
    )


def _switch(modules: Iterable[Module], models: list[Module]) -> dict[Module, str]:
    """Chooses attention and experts, and returns the reason for each layer that is not switched."""
    reasons: dict[Module, str] = {}
    attentions, experts = [], []
    for model in models:
        if _is_text_model(model):
            if find_sequences not in model._forward_pre_hooks.values():
                model.register_forward_pre_hook(find_sequences, with_kwargs=True)
            if reason := _attention_refusal(model):
                reasons |= dict.fromkeys(attention_layers(model), reason)
            elif model.config._attn_implementation != NAME:
                attentions.append(model)
        if reason := _experts_refusal(model):
            reasons |= dict.fromkeys(_experts_of(model), reason)
        elif any(x.config._experts_implementation != NAME for x in _experts_of(model)):
            experts.append(model)
    if attentions or experts:
        _own_configs(modules)

    for model in models:
        before = model.config._attn_implementation
        is_switched = any(x.config is model.config for x in attentions)
        if is_switched and hasattr(model, "init_continuous_batching"):
            _bind(model, "init_continuous_batching", partial(_continuous_batching, before))
    for model in attentions:
        model.config._attn_implementation = NAME
    for layer in (x for model in experts for x in _experts_of(model)):
        if (before := layer.config._experts_implementation) != NAME:
            layer._implementation_before_patch = before or "eager"
    for model in experts:
        model.config._experts_implementation = NAME
        # Some have a configuration that the model's does not list.
        for layer in _experts_of(model):
            layer.config._experts_implementation = NAME
            reasons.pop(layer, None)
    return reasons


def _calls_loss_function(model: Module) -> bool:
    for parent in type(model).__mro__:
        if "forward" in vars(parent):
            code = getattr(unwrap(vars(parent)["forward"]), "__code__", None)
            names = getattr(code, "co_names", ())
            if "loss_function" in names or "forward" not in names:
                return "loss_function" in names
    return False


def _decide_loss(model: Module) -> Decision:
    default = LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)
    if not _calls_loss_function(model):
        return None, "the model works out its loss without it"
    if getattr(model, "_loss_function", default) not in (ForCausalLMLoss, _layers.causal_loss):
        return None, "it is not transformers' loss for causal models"
    model.loss_function = _layers.causal_loss
    reason = _support.row_refusal(*_place(model))
    return (None, reason) if reason else ("cross_entropy", None)


def _decide_attention(module: Module) -> Decision:
    if module.config._attn_implementation != NAME:
        return None, "its model is not one that `patch` knows"
    if not _is_unchanged(module):
        return None, _FOREIGN
    operators, own = "attention, paged_attention", vars(module).get("expand_kv")
    if hasattr(module, "expand_kv") and (own is None or is_ours(own)):
        _bind(module, "expand_kv", _decoding.kept_latent)
        operators = "attention, mla_attention"
    reason = _support.attention_refusal(*_place(module), *_head_sizes(module))
    return (None, reason) if reason else (operators, None)


def _decide_experts(module: Module) -> Decision:
    if not _is_unchanged(module):
        return None, _FOREIGN
    if module.config._experts_implementation != NAME:
        return None, "it is in none of transformers' models"
    reason = _experts.experts_refusal(module, *_place(module))
    operators = "moe" if _experts.is_one_call(module) else "grouped_gemm"
    return (None, reason) if reason else (operators, None)


def _decide(module: Module) -> Decision:
    if isinstance(module, Packed):
        return module.operators, None
    kind, forwards = kind_of(module)
    if kind in forwards:
        return _replace_forward(module, forwards[kind])
    if kind == "Attention":
        return _decide_attention(module)
    if hasattr(module, "is_concatenated"):
        return _decide_experts(module)
    for kind, forwards in map(kind_of, type(module).__mro__):
        if kind in forwards and forwards[kind].refusal is _delta.refusal:
            _keep_sequences_apart(module)
    if type(module) is torch.nn.Linear:
        return None, "a plain product, with nothing to fuse"
    name = type(module).__name__
    computes = module._parameters or not module._modules or name.endswith("Attention")
    return None, f"no replacement for {name}" if computes else None


def _is_absorbed(name: str, module: Module) -> bool:
    """Whether its parent, if that is replaced, does its work."""
    if name in ("gate_proj", "up_proj", "down_proj"):
        return is_plain_linear(module)
    return name in ("act_fn", "conv1d", "forget_gate")


def patch(
    model: torch.nn.Module, *, allow_untested: bool = False, pack_weights: bool = True
) -> Report:
    """Switches a model's attention, norms, MLPs, experts, delta rule, convolution and loss to
    Merganser, in place. Its parameters, state dict and caches stay as they are, but for quantised
    layers.

    It knows Llama, DeepSeek-V3, Kimi-Linear, Qwen3-Next and Qwen3.5. Of any other model it takes
    only the experts, the loss and the quantised layers. A part that cannot run, or would be slower
    on its card, runs transformers' own code. The report is for the model's present device and
    dtype.

    Args:
        model: one of transformers', or a module that holds some.
        allow_untested: go on with a release of transformers that this was not checked against.
            Its layers may have changed, so compare the model's outputs before and after.
        pack_weights: run the layers of GPTQ, AWQ, compressed-tensors and gpt-oss's MXFP4 on packed
            weights, which replace theirs. The model then has no state dict, and cannot be saved.

    Example:
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> from merganser.integrations.transformers import patch
        >>> sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 16}
        >>> config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
        >>> report = patch(LlamaForCausalLM(config))
        >>> report.replaced["model.norm"]
        'rms_norm'

    See docs/transformers.md.
    """
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    if not (allow_untested or _OLDEST <= release <= _NEWEST):
        raise RuntimeError(
            f"[patch] transformers {transformers.__version__}: only {_OLDEST[0]}.{_OLDEST[1]} to "
            f"{_NEWEST[0]}.{_NEWEST[1]} are known to have the layers that this replaces. Install "
            "one of those, or pass allow_untested=True and compare the outputs"
        )
    modules = dict(model.named_modules()) if isinstance(model, torch.nn.Module) else {}
    models = {name: x for name, x in modules.items() if isinstance(x, PreTrainedModel)}
    if not models:
        raise TypeError(f"[patch] model: expected a PreTrainedModel, got {type(model).__name__}")
    reasons = _quantized.pack(model, next(iter(models.values())).dtype) if pack_weights else {}
    modules, report = dict(model.named_modules()), Report()

    def record(name: str, decision: Decision) -> None:
        operators, reason = decision
        if operators:
            report.replaced[name] = operators
        elif reason:
            report.left[name] = reason

    reasons |= _switch(modules.values(), list(models.values()))
    for name, each in models.items():
        if hasattr(each, "lm_head"):
            record(f"{name}.loss_function".removeprefix("."), _decide_loss(each))
    for name, module in modules.items():
        parent, _, own = name.rpartition(".")
        if parent not in report.replaced or not _is_absorbed(own, module):
            record(name, (None, reasons[module]) if module in reasons else _decide(module))
    return report
