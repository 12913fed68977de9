"""The plug-in for vLLM. See docs/serving.md."""

from merganser.integrations._plugins import decline, is_selected


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    if not is_selected("vllm"):
        return
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        decline("vllm", "the plug-in needs an NVIDIA GPU")
        return
    from merganser.integrations.vllm import _layers

    _layers.register()
