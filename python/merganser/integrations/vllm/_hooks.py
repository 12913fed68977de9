"""The two ways into vLLM: its registry of layers, and the defaults that its platform gives."""

from collections.abc import Callable
from functools import partial
from typing import Any

from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform

from merganser.integrations._plugins import say


def replace_layer(ours: Any) -> None:
    """vLLM then builds `MerganserX` wherever a model asks for `X`."""
    name = ours.__name__.removeprefix("Merganser")
    if name not in op_registry_oot:
        setting = getattr(ours, "name", name)
        ours.register_oot(ours, name=name)
        ours.name = setting  # by which `custom_ops` turns it on and off
    elif op_registry_oot[name] is not ours:
        say(f"another plug-in has replaced vllm's {name}, and keeps it")


def around_platform(method: str, hook: Callable[..., Any]) -> None:
    """The hook takes the platform's own method first. Only a plug-in that is a whole platform has
    another way to change these."""
    own = getattr(current_platform, method)
    if getattr(own, "func", None) is not hook:
        setattr(current_platform, method, partial(hook, own))
