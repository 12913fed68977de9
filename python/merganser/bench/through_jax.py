"""Operators called from JAX, beside their own lowerings to plain XLA."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import from_dlpack

import merganser.torch
from merganser.bench.case import Contender, Family, Outputs, Workload, normal, sized_family, step
from merganser.bench.function import benchmark
from merganser.bench.rounds import Timer

_SIZE = 128


class _Case(NamedTuple):
    call: Callable[..., Any]
    """Of a front end, the tensors and then `implementation`. It gives one array."""
    trained: list[torch.Tensor]
    indices: tuple[torch.Tensor, ...] = ()
    flops: int = 0


def _kda(device: torch.device, tokens: int, heads: int) -> _Case:
    rows = (1, tokens, heads)
    q, k, v, g, beta = normal(device, *[(*rows, _SIZE)] * 4, rows)

    def call(mg: Any, *tensors: Any, **options: Any) -> Any:
        return mg.kda(*tensors, l2norm=True, beta_sigmoid=True, **options)[0]

    return _Case(call, [q, k, v, torch.nn.functional.logsigmoid(g), beta])


def _attention(device: torch.device, tokens: int, heads: int) -> _Case:
    return _Case(
        lambda mg, *qkv, **options: mg.attention(*qkv, causal=True, **options),
        normal(device, *[(1, tokens, heads, _SIZE)] * 3),
        flops=2 * tokens**2 * heads * _SIZE,
    )


def _rms_norm(device: torch.device, rows: int, columns: int) -> _Case:
    tensors = normal(device, (rows, columns), (columns,))
    return _Case(lambda mg, *given, **options: mg.rms_norm(*given, **options), tensors)


def _cross_entropy(device: torch.device, rows: int, classes: int) -> _Case:
    return _Case(
        lambda mg, *given, **options: mg.cross_entropy(*given, reduction="none", **options),
        normal(device, (rows, classes)),
        (torch.arange(rows, device=device, dtype=torch.int32) % classes,),
    )


def _gated_linear(device: torch.device, m: int, n: int, k: int) -> _Case:
    x, weight = normal(device, (m, k), (2 * n, k))
    return _Case(
        lambda mg, *given, **options: mg.gated_linear(*given, **options),
        [x, weight * k**-0.5],
        flops=4 * m * n * k,
    )


def _moe(device: torch.device, tokens: int, experts: int, width: int, hidden: int) -> _Case:
    chosen = min(experts, 8)
    x, gate_up, down, scores = normal(
        device,
        (tokens, width),
        (experts, 2 * hidden, width),
        (experts, width, hidden),
        (tokens, experts),
    )
    weights, ids = merganser.torch.route(scores, chosen)

    def call(mg: Any, x: Any, gate_up: Any, down: Any, weights: Any, ids: Any, **rest: Any) -> Any:
        return mg.moe(x, gate_up, down, ids, weights, **rest)

    trained = [x, gate_up * width**-0.5, down * hidden**-0.5, weights]
    return _Case(call, trained, (ids,), 6 * tokens * chosen * width * hidden)


class _Compiled:
    """A contender. With an upstream gradient, which comes first, it trains."""

    def __init__(self, case: _Case, upstream: torch.Tensor | None, variant: str | None) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
        import jax

        import merganser.jax

        def run(upstream: Any, trained: list[Any], indices: tuple[Any, ...]) -> tuple[Any, ...]:
            def forward(*given: Any) -> Any:
                return case.call(merganser.jax, *given, *indices, implementation=variant)

            if upstream is None:
                return (forward(*trained),)
            out, pull_back = jax.vjp(forward, *trained)
            return out, *pull_back(upstream)

        self.function = jax.jit(run)
        self.arguments = jax.tree.map(
            jax.dlpack.from_dlpack, (upstream, case.trained, case.indices)
        )

    def __call__(self) -> Outputs:
        return tuple(from_dlpack(x) for x in self.function(*self.arguments))


class _BenchmarkTimer(Timer):
    """JAX cannot be captured in PyTorch's graph, so `merganser.benchmark` measures it, once."""

    def __init__(self, contender: Contender) -> None:
        assert isinstance(contender, _Compiled)
        super().__init__(contender)
        self._measured = benchmark(contender.function, *contender.arguments)
        self.peak_bytes = self._measured.peak_bytes

    def seconds(self) -> float:
        return self._measured.median_seconds


def _workload(
    make: Callable[..., _Case],
    trains: bool,
    device: torch.device,
    implementation: str | None,
    *sizes: int,
) -> Workload:
    if not _HAS_JAX:
        raise ValueError("a case that begins with jax_ needs JAX: pip install jax")
    case = make(device, *sizes)

    def in_torch(*trained: torch.Tensor) -> Any:
        return case.call(merganser.torch, *trained, *case.indices)

    upstream = in_torch(*case.trained).flip(0).contiguous() if trains else None
    expected = step(in_torch, upstream, *case.trained)
    return Workload(
        ours=_Compiled(case, upstream, implementation),
        peers={"xla": partial(_Compiled, case, upstream, "xla")},
        expected=expected,
        tolerance=0.02,
        least_bytes=sum(x.nbytes for x in (*case.trained, *case.indices, *expected)),
        flops=case.flops * (3 if trains else 1),
        timer=_BenchmarkTimer,
    )


def _family(make: Callable[..., _Case], trains: bool, form: str, shape: str, on_cpu: str) -> Family:
    name = f"jax{make.__name__}{'_train' if trains else ''}"
    family = sized_family(name, form, partial(_workload, make, trains), shape, on_cpu=on_cpu)
    return family if _HAS_JAX else replace(family, standard_shapes=(), cpu_shapes=())


_HAS_JAX = importlib.util.find_spec("jax") is not None
FAMILIES = [
    _family(make, trains, *shapes)
    for make, *shapes in (
        (_kda, "<tokens>x<heads>", "8192x32", "64x2"),
        (_attention, "<tokens>x<heads>", "8192x32", "64x2"),
        (_rms_norm, "<rows>x<columns>", "32768x4096", "64x256"),
        (_cross_entropy, "<rows>x<classes>", "8192x128256", "64x256"),
        (_gated_linear, "<M>x<N>x<K>", "8192x14336x4096", "32x64x64"),
        (_moe, "<tokens>x<experts>x<width>x<hidden>", "2048x32x2048x768", "16x12x64x32"),
    )
    for trains in (False, True)
]
