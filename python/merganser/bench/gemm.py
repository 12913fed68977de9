"""Matrix products in bfloat16. <M>x<N>x<K> has an [M, K] x and an [N, K] weight.

In gemm and its _dx, _swiglu and _fp8, a shape that ends in _invariant has batch_invariant=True.
"""

from collections.abc import Callable
from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload, normal, or_invariant, parse_sizes

_F = torch.nn.functional
_BLOCK = 128
_ROUNDING = 2**-8

Sizes = tuple[int, int, int]


def _one_product(
    ours: Callable[[], torch.Tensor],
    peers: dict[str, Callable[[], torch.Tensor]],
    expected: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
) -> Workload:
    """For a [M, K] and b [K, N]."""

    def contender(function: Callable[[], torch.Tensor]) -> Callable[[], Outputs]:
        return lambda: (function(),)

    return Workload(
        ours=contender(ours),
        peers={name: partial(contender, peer) for name, peer in peers.items()},
        expected=(expected,),
        tolerance=_ROUNDING,
        least_bytes=a.nbytes + b.nbytes + 2 * expected.numel(),
        # Tensor cores take float8 at twice the rate.
        flops=a.element_size() * a.numel() * b.shape[1],
    )


def _plain(
    which: str,
    sizes: Sizes,
    device: torch.device,
    implementation: str | None,
    batch_invariant: bool = False,
) -> Workload:
    """A layer's output, or the gradient of its input or of its weight."""
    m, n, k = sizes
    shapes = {"y": ((m, k), (n, k)), "dx": ((m, n), (n, k)), "dw": ((m, n), (m, k))}[which]
    a, b = normal(device, *shapes)
    a, b = (a.T if which == "dw" else a), (b.T if which == "y" else b)
    ours = partial(mg.gemm, a, b, implementation=implementation, batch_invariant=batch_invariant)
    return _one_product(ours, {"torch": lambda: a @ b}, a.float() @ b.float(), a, b)


def _gelu(
    activation: str, sizes: Sizes, device: torch.device, implementation: str | None
) -> Workload:
    """With a bias. The peer's fused GELU is the tanh one."""
    m, n, k = sizes
    x, weight, bias = normal(device, (m, k), (n, k), (n,))
    weight *= k**-0.5
    sums = _F.linear(x.float(), weight.float(), bias.float())
    return _one_product(
        lambda: mg.linear(x, weight, bias, activation=activation, implementation=implementation),  # type: ignore[arg-type]
        {"torch": lambda: torch._addmm_activation(bias, x, weight.T, use_gelu=True)},
        _F.gelu(sums, approximate="none" if activation == "gelu" else "tanh"),
        x,
        weight.T,
    )


def _swiglu_of(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    gate, up = _F.linear(x, weight).chunk(2, -1)
    return _F.silu(gate) * up


def _swiglu(
    sizes: Sizes, device: torch.device, implementation: str | None, batch_invariant: bool
) -> Workload:
    """N counts gates and ups together."""
    m, n, k = sizes
    x, weight = normal(device, (m, k), (n, k))
    weight *= k**-0.5
    peer = torch.compile(_swiglu_of) if device.type == "cuda" else _swiglu_of
    return _one_product(
        lambda: mg.gated_linear(
            x, weight, implementation=implementation, batch_invariant=batch_invariant
        ),
        {"torch": lambda: peer(x, weight)},
        _swiglu_of(x.float(), weight.float()),
        x,
        weight.T,
    )


def _fp8(
    sizes: Sizes, device: torch.device, implementation: str | None, batch_invariant: bool
) -> Workload:
    """With 1 x 128 and 128 x 128 scales, the first contiguous along M."""
    m, n, k = sizes
    x, weight = normal(device, (m, k), (n, k))
    a, a_scale = mg.quantize_fp8(x, granularity="group")
    b, b_scale = mg.quantize_fp8(weight, granularity="block")
    a_scale = a_scale.T.contiguous().T

    def spread(scales: torch.Tensor) -> torch.Tensor:
        return scales.repeat_interleave(_BLOCK, 1)[:, :k]

    exact_b = b.float() * spread(b_scale).repeat_interleave(_BLOCK, 0)[:n]
    operands = a, b.T, a_scale, b_scale.T
    return _one_product(
        partial(
            mg.scaled_gemm,
            *operands,
            implementation=implementation,
            batch_invariant=batch_invariant,
        ),
        {"torch": partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16)},
        (a.float() * spread(a_scale)) @ exact_b.T,
        a,
        b.T,
    )


def _loss(sizes: Sizes, device: torch.device, implementation: str | None) -> Workload:
    """<tokens>x<hidden>x<vocabulary>: the mean loss and both gradients."""
    tokens, hidden, classes = sizes
    x, weight = normal(device, (tokens, hidden), (classes, hidden))
    weight *= hidden**-0.5
    generator = torch.Generator(device).manual_seed(1)
    target = torch.randint(classes, (tokens,), generator=generator, device=device)

    @torch.enable_grad()
    def step(function: Callable[..., torch.Tensor], *given: torch.Tensor) -> Outputs:
        leaves = [each.detach().requires_grad_() for each in given]
        loss = function(*leaves, target)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    def plain(x: torch.Tensor, weight: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return _F.cross_entropy(_F.linear(x, weight), target)

    ours = partial(mg.linear_cross_entropy, implementation=implementation)
    return Workload(
        ours=partial(step, ours, x, weight),
        peers={"torch": lambda: partial(step, plain, x, weight)},
        expected=step(plain, x.float(), weight.float()),
        tolerance=2 * _ROUNDING,
        least_bytes=2 * (x.nbytes + weight.nbytes),
        flops=6 * tokens * hidden * classes,
    )


def _family(name: str, make: Callable[..., Workload], *shapes: str) -> Family:
    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        return partial(make, parse_sizes(shape, 3, "three sizes, as in 4096x4096x4096"))

    on_cpu = ("256x256x256",) if name == "gemm" else ()
    return Family(name, standard_shapes=shapes, cpu_shapes=on_cpu, parse=parse)


FOLDER = "gemm"
FAMILIES = [
    or_invariant(
        _family(
            "gemm",
            partial(_plain, "y"),
            "8192x8192x8192",
            "4096x4096x4096",
            "128x7168x7168",
            "16x7168x7168",
        )
    ),
    or_invariant(_family("gemm_dx", partial(_plain, "dx"))),
    _family("gemm_dw", partial(_plain, "dw")),
    _family("gemm_gelu", partial(_gelu, "gelu"), "8192x16384x4096"),
    _family("gemm_gelu_tanh", partial(_gelu, "gelu_tanh"), "8192x16384x4096"),
    or_invariant(_family("gemm_swiglu", _swiglu, "8192x28672x4096")),
    or_invariant(_family("gemm_fp8", _fp8, "4096x7168x7168")),
    _family("linear_cross_entropy", _loss, "8192x4096x128256"),
]
