"""Walks a model, and decides for each module."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from merganser.integrations.transformers import _attention, _delta, _experts, _layers
from merganser.integrations.transformers._modules import NAME, Module, activation_of
from merganser.integrations.transformers._packing import find_sequences

AttentionInterface.register(NAME, _attention.attention)
AttentionMaskInterface.register(NAME, _attention.mask)
ExpertsInterface.register(NAME, _experts.experts)

_OLDEST, _NEWEST = (5, 17), (5, 27)


class _Forward(NamedTuple):
    function: Callable[..., Any]
    operators: str
    refusal: Callable[[Module], str | None] = lambda module: None


def _mlp_refusal(module: Module) -> str | None:
    return None if activation_of(module) else f"no epilogue for {type(module.act_fn).__name__}"


def _delta_refusal(module: Module) -> str | None:
    if module.activation not in ("silu", "swish") or not 2 <= module.conv_kernel_size <= 4:
        return "the convolution takes a width of 2 to 4 and SiLU"
    return None


def _delta_layer(project: Callable[..., Any], rule: str) -> _Forward:
    operators = f"causal_conv1d, {rule}, {rule}_decode_step"
    return _Forward(partial(_delta.layer, project), operators, _delta_refusal)


_SHARED = {
    "RMSNorm": _Forward(_layers.norm, "rms_norm"),
    "RMSNormGated": _Forward(_layers.gated_norm, "rms_norm"),
    "MLP": _Forward(_layers.mlp, "linear", _mlp_refusal),
    "TopkRouter": _Forward(_experts.sigmoid_router, "route"),
    "TopKRouter": _Forward(_experts.softmax_router, "linear, route"),
}
_QWEN = _SHARED | {"RMSNorm": _Forward(_layers.zero_centred_norm, "rms_norm")}
_QWEN3_5 = _QWEN | {"GatedDeltaNet": _delta_layer(_delta.qwen3_5, "gated_delta_rule")}

# For each family, what its classes' names begin with, and the forward for each ending.
_FAMILIES = {
    "llama": ("Llama", _SHARED),
    "deepseek_v3": ("DeepseekV3", _SHARED),
    "kimi_linear": ("KimiLinear", _SHARED | {"DeltaAttention": _delta_layer(_delta.kimi, "kda")}),
    "qwen3_next": (
        "Qwen3Next",
        _QWEN | {"GatedDeltaNet": _delta_layer(_delta.qwen3_next, "gated_delta_rule")},
    ),
    "qwen3_5": ("Qwen3_5", _QWEN3_5),
    "qwen3_5_moe": ("Qwen3_5Moe", _QWEN3_5),
}

# Children whose work a replaced module does.
_ABSORBED = ("act_fn", "conv1d", "forget_gate", "gate_proj", "up_proj", "down_proj")


def _class_of(module: Module) -> type:
    """Beneath the one that FSDP puts over it."""
    return next(c for c in type(module).__mro__ if not issubclass(c, FSDPModule))


def _kind(module: Module) -> tuple[str | None, dict[str, _Forward]]:
    """The ending of its class's name. A subclass from elsewhere may do anything, and has none."""
    package, _, family = _class_of(module).__module__.rpartition(".")[0].rpartition(".")
    if package != "transformers.models" or family not in _FAMILIES:
        return None, {}
    prefix, forwards = _FAMILIES[family]
    return _class_of(module).__name__.removeprefix(prefix), forwards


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
    setattr(module, method, partial(function, module))
    module._replicate_for_data_parallel = partial(_replica, module)


def _replica(module: Module) -> Module:
    """DataParallel copies attributes as they are, which would leave ours bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, method in vars(module).items():
        if isinstance(method, partial) and method.args and method.args[-1] is module:
            setattr(replica, name, partial(method.func, *method.args[:-1], replica))
    return replica


def _replace_forward(module: Module, forward: _Forward) -> str | None:
    """The reason, if it does not."""
    # Accelerate keeps the real one under another name, and moves operands before it calls that.
    attribute = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
    present = getattr(module, attribute)
    is_own = getattr(present, "__func__", None) is type(module).forward
    if not is_own and not getattr(getattr(present, "func", None), "__module__", "").startswith(
        NAME
    ):
        return "something else has replaced its forward"
    if any(getattr(getattr(x, "_hf_hook", None), "offload", False) for x in module.modules()):
        return "its weights are offloaded"
    if refusal := forward.refusal(module):
        return refusal
    _bind(module, attribute, forward.function)
    return None


def _has_plain_experts(model: Module) -> bool:
    """A quantiser puts a class of its own in their place, with a registry of its own."""
    experts = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    return bool(experts) and all(
        _class_of(module).__module__.startswith("transformers.models.")
        and not _experts.has_own_norm(module)
        for module in experts
    )


def _set_hooks(name: str, model: Module, report: Report) -> None:
    if _kind(model)[0] in ("Model", "TextModel") and hasattr(model, "layers"):
        if not model.config.attention_dropout:
            model.set_attn_implementation(NAME)
        if find_sequences not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(find_sequences, with_kwargs=True)
    if _has_plain_experts(model):
        model.set_experts_implementation(NAME)
        if _class_of(model) is not type(model):  # That has looked at the source of FSDP's class.
            model.config._experts_implementation = NAME
    if hasattr(model, "lm_head"):
        key = f"{name}.loss_function".removeprefix(".")
        present = getattr(
            model, "_loss_function", LOSS_MAPPING.get(model.loss_type or "ForCausalLM")
        )
        if present in (ForCausalLMLoss, _layers.causal_loss):
            model.loss_function = _layers.causal_loss
            report.replaced[key] = "cross_entropy"
        else:
            report.left[key] = "it is not transformers' loss for causal models"


def _decide(module: Module) -> tuple[str | None, str | None]:
    """The operators that it now runs, or why none. Neither, for a mere container."""
    kind, forwards = _kind(module)
    if kind in forwards:
        refusal = _replace_forward(module, forwards[kind])
        return (None, refusal) if refusal else (forwards[kind].operators, None)
    if kind == "Attention":
        if module.config._attn_implementation != NAME:
            has_dropout = module.config.attention_dropout
            return None, "attention has no dropout" if has_dropout else "its model is a subclass"
        if not hasattr(module, "expand_kv"):
            return "attention, paged_attention", None
        _bind(module, "expand_kv", _attention.kept_latent)
        return "attention, mla_attention", None
    if hasattr(module, "is_concatenated"):
        if module.config._experts_implementation != NAME:
            return None, "the model's experts are quantised, or end in a norm"
        return "moe" if _experts.is_one_call(module) else "grouped_gemm", None
    if type(module) is torch.nn.Linear:
        return None, "a plain product, with nothing to fuse"
    name = type(module).__name__
    computes = module._parameters or not module._modules or name.endswith("Attention")
    return None, f"no replacement for {name}" if computes else None


def patch(model: torch.nn.Module, *, allow_untested: bool = False) -> Report:
    """Switches a model's attention, norms, MLPs, experts, delta rule, convolution and loss to
    Merganser, in place. Its parameters, state dict and caches stay as they are.

    It knows Llama, DeepSeek-V3, Kimi-Linear, Qwen3-Next and Qwen3.5. Of any other model it takes
    only the experts and the loss.

    Args:
        model: one of transformers', or a module that holds some.
        allow_untested: go on with a release of transformers that this was not checked against.
            Its layers may have changed, so compare the model's outputs before and after.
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
    report = Report()
    for name, each in models.items():
        _set_hooks(name, each, report)
    for name, module in modules.items():
        parent, _, own = name.rpartition(".")
        if parent in report.replaced and own in _ABSORBED:
            continue
        operators, reason = _decide(module)
        if operators:
            report.replaced[name] = operators
        elif reason:
            report.left[name] = reason
    return report
