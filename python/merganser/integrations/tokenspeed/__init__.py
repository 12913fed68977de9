"""The plug-in for TokenSpeed. See docs/serving.md."""

from merganser.integrations._plugins import decline, is_selected


def register() -> None:
    """The entry point, which TokenSpeed calls in each of its processes."""
    if not is_selected("tokenspeed-kernel"):
        return
    from tokenspeed_kernel.platform import current_platform

    if not current_platform().is_nvidia:
        decline("tokenspeed-kernel", "the plug-in needs an NVIDIA GPU")
        return
    from merganser.integrations.tokenspeed import _kernels

    _kernels.register()
