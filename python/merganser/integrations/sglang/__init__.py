"""The plug-in for SGLang. See docs/serving.md."""

from typing import Any

from merganser.integrations._plugins import decline, selected_parts

_LINEAR = "sglang.srt.layers.attention.linear"
_EXPERTS = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe.fused_experts_impl"


def register() -> None:
    """The entry point, which SGLang calls in each of its processes.

    It hooks the kernels' dispatchers, since SGLang reads its registry of linear-attention back ends
    only on platforms that are plug-ins themselves. It hooks the experts inside their custom
    operator, where no compiler looks."""
    parts = selected_parts("sglang", ("delta", "experts"))
    if not parts:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.utils import is_cuda

    if not is_cuda():
        decline("sglang", "the plug-in needs an NVIDIA GPU")
        return
    if "delta" in parts:
        for target, hook in (
            ("kda_backend.KDAKernelDispatcher.__init__", _after_kda_dispatcher),
            ("gdn_backend.GDNKernelDispatcher.__init__", _after_gdn_dispatcher),
            ("gdn_backend.use_track_state_snapshot", _after_choice_of_snapshot),
        ):
            HookRegistry.register(f"{_LINEAR}.{target}", hook, HookType.AFTER)
    if "experts" in parts:
        HookRegistry.register(_EXPERTS, _around_experts, HookType.AROUND)


def _around_experts(own: Any, *given: Any, **named: Any) -> Any:
    from merganser.integrations.sglang._experts import fused_experts

    return fused_experts(own, *given, **named)


def _after_kda_dispatcher(_: None, dispatcher: Any, *given: Any, **named: Any) -> None:
    from merganser.integrations.sglang._kernels import MerganserKDAKernel, install

    install(MerganserKDAKernel(), dispatcher)


def _after_gdn_dispatcher(_: None, dispatcher: Any, *given: Any, **named: Any) -> None:
    from merganser.integrations.sglang._kernels import MerganserGDNKernel, install

    if named.get("round_beta_to_input_dtype"):
        decline("sglang", "the plug-in does not round beta as this model asks")
    else:
        install(MerganserGDNKernel(), dispatcher)


def _after_choice_of_snapshot(chosen: bool, kernel: Any) -> bool:
    """SGLang's other way to a checkpoint needs the state after every chunk."""
    return chosen or getattr(kernel, "keeps_only_snapshots", False)
