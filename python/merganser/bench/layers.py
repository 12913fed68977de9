"""What training adds to the matrix products, in bfloat16, and the quantiser.

<M>x<N>x<K> has an [M, K] x and an [N, K] weight. A _train case is the output and every gradient.
"""

from functools import partial

import torch

import merganser.torch as mg
from merganser.bench.case import Outputs, Workload, against, normal, sized_family, step

_F = torch.nn.functional
_ROUNDING = 2**-8
_GROUP = 128
_LARGEST_E4M3 = 448


def _linear(device: torch.device, implementation: str | None, m: int, n: int, k: int) -> Workload:
    x, weight, bias, upstream = normal(device, (m, k), (n, k), (n,), (m, n))
    ours = partial(mg.linear, implementation=implementation)
    return against(_F.linear, ours, x, weight, bias, upstream=upstream, flops=6 * m * n * k)


def _plain_mlp(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = _F.linear(x, gate_up).chunk(2, -1)
    return _F.linear(_F.silu(gate) * up, down)


def _mlp(device: torch.device, implementation: str | None, m: int, n: int, k: int) -> Workload:
    """With SwiGLU, and a hidden layer of N."""
    x, gate_up, down, upstream = normal(device, (m, k), (2 * n, k), (k, n), (m, k))
    return against(
        _plain_mlp,
        partial(mg.mlp, layout="concat", implementation=implementation),
        x,
        gate_up * k**-0.5,
        down * n**-0.5,
        upstream=upstream,
        flops=18 * m * n * k,
        tolerance=2 * _ROUNDING,
    )


def _add(device: torch.device, implementation: str | None, m: int, n: int, k: int) -> Workload:
    """A product is added to a matrix in place."""
    x, weight, before = normal(device, (m, k), (n, k), (m, n))
    weight *= k**-0.5
    sums = before.clone()
    return Workload(
        ours=lambda: (mg.gemm(x, weight.T, c=sums, out=sums, implementation=implementation),),
        peers={"torch": lambda: lambda: (sums.addmm_(x, weight.T),)},
        expected=(before.float().addmm(x.float(), weight.T.float()),),
        tolerance=_ROUNDING,
        least_bytes=x.nbytes + weight.nbytes + 2 * sums.nbytes,
        flops=2 * m * n * k,
        restore=lambda: sums.copy_(before),
    )


def _activation_gradient(
    device: torch.device, implementation: str | None, m: int, n: int, k: int
) -> Workload:
    """The product is the gradient of a SiLU's output."""
    a, b, z = normal(device, (m, k), (k, n), (m, n))

    def plain(a: torch.Tensor, b: torch.Tensor, z: torch.Tensor) -> Outputs:
        return step(_F.silu, a @ b, z)[::-1]

    return Workload(
        ours=partial(
            mg.gemm_activation_gradient, a, b, z, activation="silu", implementation=implementation
        ),
        peers={"torch": lambda: partial(plain, a, b, z)},
        expected=plain(a.float(), b.float(), z.float()),
        tolerance=_ROUNDING,
        least_bytes=a.nbytes + b.nbytes + 3 * z.nbytes,
        flops=2 * m * n * k,
    )


def _outer(
    device: torch.device, implementation: str | None, groups: int, m: int, n: int, k: int
) -> Workload:
    """The gradient of each group's weight, with M rows in every group."""
    x, y = normal(device, (groups * m, k), (groups * m, n))
    sizes = torch.full((groups,), m, dtype=torch.int32, device=device)
    return against(
        lambda x, y: x.view(groups, m, k).mT @ y.view(groups, m, n),
        partial(mg.grouped_outer, group_sizes=sizes, implementation=implementation),
        x,
        y,
        flops=2 * groups * m * n * k,
    )


def _grouped_activation_gradient(
    device: torch.device, implementation: str | None, groups: int, m: int, n: int, k: int
) -> Workload:
    """As `_activation_gradient`, with M rows in every group."""
    x, weight, z = normal(device, (groups * m, k), (groups, k, n), (groups * m, n))
    sizes = torch.full((groups,), m, dtype=torch.int32, device=device)

    def plain(x: torch.Tensor, weight: torch.Tensor, z: torch.Tensor) -> Outputs:
        return step(_F.silu, (x.view(groups, m, k) @ weight).view_as(z), z)[::-1]

    ours = partial(mg.grouped_gemm_activation_gradient, x, weight, sizes, z, activation="silu")
    return Workload(
        ours=lambda: ours(implementation=implementation)[:2],
        peers={"torch": lambda: partial(plain, x, weight, z)},
        expected=plain(x.float(), weight.float(), z.float()),
        tolerance=_ROUNDING,
        least_bytes=x.nbytes + weight.nbytes + 3 * z.nbytes,
        flops=2 * groups * m * n * k,
    )


def _quantize(device: torch.device, implementation: str | None, m: int, k: int) -> Workload:
    """With a scale for each 128 elements of a row."""
    if k % _GROUP:
        raise ValueError(f"expected a K that is a multiple of {_GROUP}, got {k}")
    [x] = normal(device, (m, k))

    def plain() -> Outputs:
        groups = x.float().view(m, -1, _GROUP)
        scales = groups.abs().amax(-1) / _LARGEST_E4M3
        return (groups / scales[..., None]).to(torch.float8_e4m3fn).view(m, k), scales

    values, scales = plain()
    return Workload(
        ours=partial(mg.quantize_fp8, x, granularity="group", implementation=implementation),
        peers={"torch": lambda: plain},
        expected=(values.float(), scales),
        # A scale that differs in its last bit sends ties the other way.
        tolerance=2 * _ROUNDING,
        least_bytes=x.nbytes + values.nbytes + scales.nbytes,
    )


_PRODUCT, _SMALL = "<M>x<N>x<K>", "40x136x264"
FOLDER = "gemm"
FAMILIES = [
    sized_family("gemm_add", _PRODUCT, _add, "4096x4096x4096", on_cpu=_SMALL),
    sized_family("gemm_dsilu", _PRODUCT, _activation_gradient, "4096x4096x4096", on_cpu=_SMALL),
    sized_family("gemm_quantize", "<M>x<K>", _quantize, "16384x7168", on_cpu="40x256"),
    sized_family("linear_train", _PRODUCT, _linear, "4096x4096x4096", on_cpu=_SMALL),
    sized_family("linear_mlp_train", _PRODUCT, _mlp, "4096x14336x4096", on_cpu=_SMALL),
    sized_family(
        "grouped_dsilu",
        f"<groups>x{_PRODUCT}",
        _grouped_activation_gradient,
        "128x512x1536x2048",
        on_cpu=f"3x{_SMALL}",
    ).in_folder("moe"),
    sized_family(
        "grouped_outer", f"<groups>x{_PRODUCT}", _outer, "128x512x1536x2048", on_cpu=f"3x{_SMALL}"
    ),
]
