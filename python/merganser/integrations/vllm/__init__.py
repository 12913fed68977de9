"""The plug-in for vLLM. See docs/serving.md."""

from importlib import import_module

from merganser.integrations._plugins import decline, selected_parts

_MODULES = {"delta": "_layers", "norms": "_norms", "experts": "_experts", "attention": "_attention"}


def register() -> None:
    """The entry point, which vLLM calls in each of its processes, and may call again."""
    parts = selected_parts("vllm")
    if not parts:
        return
    from vllm import envs
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        decline("vllm", "the plug-in needs an NVIDIA GPU")
        return
    for part in parts:
        if part != "delta" and envs.VLLM_BATCH_INVARIANT:
            decline("vllm", "the plug-in does not offer VLLM_BATCH_INVARIANT", part)
        elif part != "delta" and not current_platform.is_device_capability(90):
            decline("vllm", "the plug-in's are for Hopper", part)
        else:
            import_module(f"{__name__}.{_MODULES[part]}").register()
