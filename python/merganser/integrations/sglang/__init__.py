"""The plug-in for SGLang. See docs/serving.md."""

from typing import Any

from merganser.integrations._plugins import decline, is_selected

_LINEAR = "sglang.srt.layers.attention.linear"


def register() -> None:
    """The entry point, which SGLang calls in each of its processes.

    It hooks the kernels' dispatchers, since SGLang reads its registry of linear-attention back ends
    only on platforms that are plug-ins themselves."""
    if not is_selected("sglang"):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.utils import is_cuda

    if not is_cuda():
        decline("sglang", "the plug-in needs an NVIDIA GPU")
        return
    for target, hook in (
        ("kda_backend.KDAKernelDispatcher.__init__", _after_kda_dispatcher),
        ("gdn_backend.GDNKernelDispatcher.__init__", _after_gdn_dispatcher),
        ("gdn_backend.use_track_state_snapshot", _after_choice_of_snapshot),
    ):
        HookRegistry.register(f"{_LINEAR}.{target}", hook, HookType.AFTER)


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
