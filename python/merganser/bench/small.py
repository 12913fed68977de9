"""Gates, quantised results and residual streams, in bfloat16: <tokens>x<columns>.

The _fp8 cases quantise in groups, and the _train cases include every gradient."""

from collections.abc import Callable
from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload, against, normal, sized_family

_SOURCES = 9


def _gate(
    train: bool, device: torch.device, implementation: str | None, tokens: int, columns: int
) -> Workload:
    gate, up, upstream = normal(device, *[(tokens, columns)] * 3)
    return against(
        lambda gate, up: torch.nn.functional.silu(gate) * up,
        partial(mg.gated_activation, implementation=implementation),
        gate,
        up,
        upstream=upstream if train else None,
    )


def _quantized(
    gated: bool, device: torch.device, implementation: str | None, tokens: int, columns: int
) -> Workload:
    """The peer is the same in two calls."""
    x, other = normal(device, (tokens, columns), (tokens, columns) if gated else (columns,))
    function: Callable[..., torch.Tensor | Outputs] = mg.gated_activation if gated else mg.rms_norm

    def apart() -> Outputs:
        out = function(x, other)
        assert isinstance(out, torch.Tensor)
        return mg.quantize_fp8(out, granularity="group")

    return Workload(
        ours=lambda: tuple(function(x, other, quantize="group", implementation=implementation)),
        peers={"two calls": lambda: apart},
        expected=tuple(each.float() for each in apart()),
        tolerance=0,
        least_bytes=sum(each.nbytes for each in (x, other, *apart())),
        comparable=lambda outputs: tuple(each.float() for each in outputs),
    )


def _plain_read(
    streams: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor
) -> Outputs:
    flat = streams.flatten(1).float()
    products = (torch.rms_norm(flat, flat.shape[1:], eps=1e-6) @ weight.T).tensor_split([4, 8], 1)
    pre, post, mix = map(torch.addcmul, bias.tensor_split([4, 8]), products, scale)
    mix = mix.unflatten(1, (4, 4)).softmax(-1) + 1e-6
    for axis in ([-2, -1] * 20)[:-1]:
        mix = mix / (mix.sum(axis, keepdim=True) + 1e-6)
    x = ((pre.sigmoid() + 1e-6)[..., None] * streams).sum(1)
    return x.to(streams.dtype), 2 * post.sigmoid(), mix


def _read(
    train: bool, device: torch.device, implementation: str | None, tokens: int, columns: int
) -> Workload:
    streams, weight, bias = normal(device, (tokens, 4, columns), (24, 4 * columns), (24,))
    parameters = weight.float() / (4 * columns) ** 0.5, torch.ones(3, device=device), bias.float()
    upstream = normal(device, (tokens, columns), (tokens, 4), (tokens, 4, 4)) if train else []

    def step(function: Callable[..., Outputs], streams: torch.Tensor) -> Outputs:
        leaves = [x.detach().requires_grad_(train) for x in (streams, *parameters)]
        with torch.enable_grad():
            results = function(*leaves)
        gradients = torch.autograd.grad(results, leaves, upstream) if train else ()
        return *(x.detach() for x in results), *gradients

    ours = partial(step, partial(mg.hyper_connection_read, implementation=implementation), streams)
    return Workload(
        ours=ours,
        peers={"torch": lambda: partial(step, _plain_read, streams)},
        expected=step(_plain_read, streams.float()),
        tolerance=2**-8,
        least_bytes=sum(x.nbytes for x in (streams, *parameters, *upstream, *ours())),
    )


def _plain_write(
    streams: torch.Tensor, y: torch.Tensor, post: torch.Tensor, mix: torch.Tensor
) -> torch.Tensor:
    return post.to(y.dtype)[..., None] * y[:, None] + mix.to(y.dtype).mT @ streams


def _write(
    train: bool, device: torch.device, implementation: str | None, tokens: int, columns: int
) -> Workload:
    streams, upstream, y, post, mix = normal(
        device, *[(tokens, 4, columns)] * 2, (tokens, columns), (tokens, 4), (tokens, 4, 4)
    )
    ours = partial(mg.hyper_connection_write, implementation=implementation)
    inputs = streams, y, post.float(), mix.float()
    return against(_plain_write, ours, *inputs, upstream=upstream if train else None)


def _plain_residual(sources: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    logits = torch.rms_norm(sources.float(), weight.shape, eps=1e-6) @ weight.float()
    return (logits.softmax(1)[..., None] * sources).sum(1).to(sources.dtype)


def _residual(
    train: bool, device: torch.device, implementation: str | None, tokens: int, columns: int
) -> Workload:
    sources, weight, upstream = normal(
        device, (tokens, _SOURCES, columns), (columns,), (tokens, columns)
    )
    ours = partial(mg.attention_residual, implementation=implementation)
    inputs = sources, weight / columns**0.5
    return against(_plain_residual, ours, *inputs, upstream=upstream if train else None)


def _family(name: str, make: Callable[..., Workload], option: bool, *shapes: str) -> Family:
    return sized_family(name, "<tokens>x<columns>", partial(make, option), *shapes, on_cpu="20x136")


FOLDER = "rowwise"
FAMILIES = [
    _family("gated_activation", _gate, False, "1x14336", "8192x14336"),
    _family("gated_activation_train", _gate, True, "8192x14336"),
    _family("gated_activation_fp8", _quantized, True, "1x14336", "8192x14336"),
    _family("rms_norm_fp8", _quantized, False, "1x7168", "16384x7168"),
    _family("hyper_read", _read, False, "1x4096", "8192x4096", "8192x7168"),
    _family("hyper_read_train", _read, True, "8192x4096"),
    _family("hyper_write", _write, False, "1x4096", "8192x4096"),
    _family("hyper_write_train", _write, True, "8192x4096"),
    _family("residual_attention", _residual, False, "1x7168", "4096x7168"),
    _family("residual_attention_train", _residual, True, "4096x7168"),
]
