"""The plug-in for TokenSpeed. See docs/serving.md."""

from importlib import import_module

from merganser.integrations._plugins import decline, selected_parts

_MODULES = {"delta": "_kernels", "attention": "_attention"}


def register() -> None:
    """The entry point, which TokenSpeed calls in each of its processes."""
    parts = selected_parts("tokenspeed-kernel", _MODULES)
    if not parts:
        return
    from tokenspeed_kernel.platform import current_platform

    if not current_platform().is_nvidia:
        decline("tokenspeed-kernel", "the plug-in needs an NVIDIA GPU")
        return
    for part in parts:
        import_module(f"{__name__}.{_MODULES[part]}").register()
