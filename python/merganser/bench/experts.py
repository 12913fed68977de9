"""The products of a mixture-of-experts layer, and the whole layer, in bfloat16 or float8.

A product's shape is E<experts>_K<depth>_N<columns>_M<rows>, with the rows spread at random: evenly,
or with "_skewed" by Zipf's law. A layer's is <model>_T<tokens>, where the model is a name or
D<hidden>_E<experts>_K<k>_I<width>. Every weight has a contiguous row for each of its outputs.
A shape that ends in _invariant has batch_invariant=True.

The layer's peer is compiled for each case. `python -m merganser.bench.experts [CASE ...]` does that
ahead of time, for all cases at once and in little memory, and PyTorch's cache keeps the results.
"""

import gc
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch

import merganser.torch as mg
from merganser.bench import timing
from merganser.bench.case import Family, Outputs, Workload, or_invariant, step

_BLOCK = 128
ROUNDING = 2**-8
_CHECKED_EXPERTS = 8  # of a weight's gradient, which in float32 might not fit
_MODELS = {
    "qwen3_next": "D2048_E512_K10_I512",
    "kimi_linear": "D2304_E256_K8_I1024",
    "deepseek_v3": "D7168_E256_K8_I2048",
    "kimi_k3": "D3584_E896_K16_I3072",
}
_SIZE = r"([1-9]\d*)"

Function = Callable[..., torch.Tensor]


class Source:
    """Seeded inputs, each made in place."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":  # The last case's weights may have taken most of the card.
            gc.collect()
            timing.release_cached_memory()
        self.device = device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, deviation: float = 1) -> torch.Tensor:
        empty = torch.empty(shape, device=self.device, dtype=torch.bfloat16)
        return empty.normal_(std=deviation, generator=self.generator)

    def weight(self, experts: int, outputs: int, inputs: int) -> torch.Tensor:
        return self.normal(experts, outputs, inputs, deviation=inputs**-0.5)

    def group_sizes(self, experts: int, rows: int, skewed: bool) -> torch.Tensor:
        ranks = 1 + torch.randperm(experts, generator=self.generator, device=self.device)
        odds = ranks ** (-1.0 if skewed else 0.0)
        ids = torch.multinomial(odds, rows, replacement=True, generator=self.generator)
        return ids.bincount(minlength=experts).int()

    def routing(self, tokens: int, experts: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        logits = torch.randn(tokens, experts, generator=self.generator, device=self.device)
        best, ids = logits.topk(k)
        return ids.int(), best.softmax(-1)


def _checked(experts: int) -> slice:
    return slice(None, None, max(experts // _CHECKED_EXPERTS, 1))


def _comparable(outputs: Outputs) -> Outputs:
    return tuple(x[_checked(len(x))] if x.ndim == 3 else x for x in outputs)


def unscaled(values: torch.Tensor, scales: torch.Tensor, rows: int = _BLOCK) -> torch.Tensor:
    """A matrix in float32, from float8 with a scale for each `rows` x 128."""
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(_BLOCK, 1)
    return values.float() * spread[: values.shape[0], : values.shape[1]]


@dataclass(frozen=True)
class Product:
    experts: int
    k: int
    n: int
    m: int
    skewed: bool

    @staticmethod
    def parse(shape: str) -> "Product":
        match = re.fullmatch(f"E{_SIZE}_K{_SIZE}_N{_SIZE}_M{_SIZE}(_uniform|_skewed)?", shape)
        if match is None:
            raise ValueError("expected E<experts>_K<depth>_N<columns>_M<rows>[_uniform|_skewed]")
        experts, k, n, m = map(int, match.groups()[:4])
        return Product(experts, k, n, m, match[5] == "_skewed")


def expected_product(
    x: torch.Tensor,
    weights: Iterable[torch.Tensor],
    sizes: torch.Tensor,
    upstream: torch.Tensor | None,
) -> Outputs:
    """In float32, with one expert's weight at a time."""
    counts = sizes.tolist()
    rows = x.split(counts)
    gradients = [None] * len(counts) if upstream is None else upstream.float().split(counts)
    parts = [
        step(torch.nn.functional.linear, gradient, own.float(), weight.float())
        for own, weight, gradient in zip(rows, weights, gradients, strict=True)
    ]
    results = list(zip(*parts, strict=True))
    return (
        *(torch.cat(each) for each in results[:2]),
        *(torch.stack(each[_checked(len(counts))]) for each in results[2:]),
    )


def _product(
    case: Product,
    device: torch.device,
    implementation: str | None,
    *,
    trains: bool,
    batch_invariant: bool,
) -> Workload:
    source = Source(device)
    sizes = source.group_sizes(case.experts, case.m, case.skewed)
    x, weight = source.normal(case.m, case.k), source.weight(case.experts, case.n, case.k)
    upstream = source.normal(case.m, case.n) if trains else None
    ends = sizes.cumsum(0).int()

    def ours(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return mg.grouped_gemm(
            x, weight.mT, sizes, implementation=implementation, batch_invariant=batch_invariant
        )

    def plain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return torch._grouped_mm(x, weight.mT, ends)

    forward_bytes = x.nbytes + 2 * case.m * case.n + int(sizes.count_nonzero()) * weight[0].nbytes
    return Workload(
        ours=partial(step, ours, upstream, x, weight),
        peers={"torch": lambda: partial(step, plain, upstream, x, weight)},
        expected=expected_product(x, weight, sizes, upstream),
        tolerance=ROUNDING,
        least_bytes=2 * forward_bytes if trains else forward_bytes,
        flops=(6 if trains else 2) * case.m * case.n * case.k,
        comparable=_comparable,
    )


def _scaled_product(
    case: Product, device: torch.device, implementation: str | None, batch_invariant: bool
) -> Workload:
    """PyTorch has no grouped product with blocks of scales, so there is no peer."""
    source = Source(device)
    sizes = source.group_sizes(case.experts, case.m, case.skewed)
    x, x_scale = mg.quantize_fp8(source.normal(case.m, case.k), granularity="group")
    weight, scale = mg.quantize_fp8(
        source.weight(case.experts, case.n, case.k), granularity="block"
    )
    weight_bytes = int(sizes.count_nonzero()) * weight[0].nbytes
    ours = partial(
        mg.grouped_gemm,
        x,
        weight.mT,
        sizes,
        implementation=implementation,
        batch_invariant=batch_invariant,
        x_scale=x_scale,
        weight_scale=scale.mT,
    )
    return Workload(
        ours=lambda: (ours(),),
        peers={},
        expected=expected_product(
            unscaled(x, x_scale, 1), map(unscaled, weight, scale), sizes, None
        ),
        tolerance=ROUNDING,
        least_bytes=x.nbytes + 2 * case.m * case.n + weight_bytes,
        flops=case.m * case.n * case.k,  # Tensor cores take float8 at twice the rate.
    )


@dataclass(frozen=True)
class Layer:
    hidden: int
    experts: int
    k: int
    width: int
    tokens: int

    @staticmethod
    def parse(shape: str) -> "Layer":
        model, _, tokens = shape.rpartition("_")
        form = f"D{_SIZE}_E{_SIZE}_K{_SIZE}_I{_SIZE}_T{_SIZE}"
        match = re.fullmatch(form, f"{_MODELS.get(model, model)}_{tokens}")
        if match is None:
            raise ValueError(
                f"expected <model>_T<tokens>, where the model is {', '.join(_MODELS)} or "
                "D<hidden>_E<experts>_K<k>_I<width>"
            )
        case = Layer(*map(int, match.groups()))
        if case.k > case.experts:
            raise ValueError(f"expected k to be at most the {case.experts} experts, got {case.k}")
        return case

    def make(
        self, device: torch.device, trains: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None, Outputs]:
        """The expert ids, the upstream gradient, and x, gate_up, down and the weights."""
        source = Source(device)
        gate_up = source.weight(self.experts, 2 * self.width, self.hidden)
        down = source.weight(self.experts, self.hidden, self.width)
        ids, weights = source.routing(self.tokens, self.experts, self.k)
        x = source.normal(self.tokens, self.hidden)
        return ids, source.normal(*x.shape) if trains else None, (x, gate_up, down, weights)


def _plain_layer(
    ids: torch.Tensor,
    x: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(gate_up.shape[0], device=ids.device, dtype=ids.dtype)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    y = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    return (y[rows.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def _compiled_layer(ids: torch.Tensor) -> Function:
    """Only the count of experts is left open, which no sizeable compiled kernel depends on."""
    torch.compiler.reset()  # Or other cases' shapes would make every size dynamic.
    compiled = torch.compile(_plain_layer, fullgraph=True)

    def layer(*inputs: torch.Tensor) -> torch.Tensor:
        for weight in inputs[1:3]:
            torch._dynamo.maybe_mark_dynamic(weight, 0)
        return compiled(ids, *inputs)

    return layer


def _expert(
    x: torch.Tensor, weights: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up) @ down.T * weights[:, None]


def _expected_layer(
    ids: torch.Tensor,
    upstream: torch.Tensor | None,
    x: torch.Tensor,
    matrices: Iterable[Sequence[torch.Tensor]],
    weights: torch.Tensor,
    experts: int,
) -> Outputs:
    """In float32, with one expert's two matrices at a time."""
    x, flat = x.float(), ids.flatten()
    groups = flat.argsort().split(flat.bincount(minlength=experts).tolist())
    out, grad_x, grad_weights = torch.zeros_like(x), torch.zeros_like(x), torch.zeros_like(weights)
    kept = []
    for expert, (slots, own) in enumerate(zip(groups, matrices, strict=True)):
        if upstream is None and len(slots) == 0:
            continue
        tokens = slots // ids.shape[1]
        inputs = x[tokens], weights.flatten()[slots], *(matrix.float() for matrix in own)
        gradient = None if upstream is None else upstream[tokens].float()
        y, *gradients = step(_expert, gradient, *inputs)
        out.index_add_(0, tokens, y)
        if gradients:
            grad_x.index_add_(0, tokens, gradients[0])
            grad_weights.view(-1)[slots] = gradients[1]
            if expert in range(experts)[_checked(experts)]:
                kept.append(gradients[2:])
    if upstream is None:
        return (out,)
    return out, grad_x, *(torch.stack(each) for each in zip(*kept, strict=True)), grad_weights


def _layer(
    case: Layer,
    device: torch.device,
    implementation: str | None,
    *,
    trains: bool,
    batch_invariant: bool,
) -> Workload:
    ids, upstream, inputs = case.make(device, trains)
    x, gate_up, down, weights = inputs

    def ours(
        x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        return mg.moe(
            x,
            gate_up,
            down,
            ids,
            weights,
            implementation=implementation,
            batch_invariant=batch_invariant,
        )

    def peer() -> Callable[[], Outputs]:
        plain = _compiled_layer(ids) if device.type == "cuda" else partial(_plain_layer, ids)
        return partial(step, plain, upstream, *inputs)

    matrices = zip(gate_up, down, strict=True)
    forward_bytes = 2 * x.nbytes + len(ids.unique()) * (gate_up[0].nbytes + down[0].nbytes)
    return Workload(
        ours=partial(step, ours, upstream, *inputs),
        peers={"torch": peer},
        expected=_expected_layer(ids, upstream, x, matrices, weights, case.experts),
        tolerance=2 * ROUNDING,
        least_bytes=2 * forward_bytes if trains else forward_bytes,
        flops=(18 if trains else 6) * ids.numel() * case.hidden * case.width,
        comparable=_comparable,
    )


def _scaled_layer(
    case: Layer, device: torch.device, implementation: str | None, batch_invariant: bool
) -> Workload:
    ids, _, (x, gate_up, down, weights) = case.make(device, trains=False)
    gate_up, gate_up_scale = mg.quantize_fp8(gate_up, granularity="block")
    down, down_scale = mg.quantize_fp8(down, granularity="block")
    ours = partial(
        mg.moe,
        gate_up_scale=gate_up_scale,
        down_scale=down_scale,
        implementation=implementation,
        batch_invariant=batch_invariant,
    )
    matrices = zip(
        map(unscaled, gate_up, gate_up_scale), map(unscaled, down, down_scale), strict=True
    )
    return Workload(
        ours=lambda: (ours(x, gate_up, down, ids, weights),),
        peers={},
        expected=_expected_layer(ids, None, x, matrices, weights, case.experts),
        tolerance=2**-4,  # What is expected rounds neither x nor the hidden layer to float8.
        least_bytes=2 * x.nbytes + len(ids.unique()) * (gate_up[0].nbytes + down[0].nbytes),
        flops=3 * ids.numel() * case.hidden * case.width,
    )


def _family(
    name: str, kind: type[Product | Layer], make: Callable[..., Workload], *shapes: str
) -> Family:
    on_cpu = {"grouped_gemm": ("E8_K128_N128_M256",), "moe": ("D128_E8_K2_I64_T128",)}
    return or_invariant(
        Family(name, shapes, on_cpu.get(name, ()), lambda text: partial(make, kind.parse(text)))
    )


_MANY_ROWS, _DEEP, _FEW_ROWS = (
    "E128_K2048_N1536_M65536",
    "E32_K7168_N4096_M32768",
    "E128_K2048_N1536_M512",
)
FOLDER = "moe"
FAMILIES = [
    _family(
        "grouped_gemm",
        Product,
        partial(_product, trains=False),
        f"{_MANY_ROWS}_uniform",
        f"{_MANY_ROWS}_skewed",
        _DEEP,
        _FEW_ROWS,
    ).in_folder("gemm"),
    _family("grouped_gemm_train", Product, partial(_product, trains=True), _MANY_ROWS, _DEEP),
    _family("grouped_gemm_fp8", Product, _scaled_product, _DEEP, _FEW_ROWS).in_folder("gemm"),
    _family(
        "moe",
        Layer,
        partial(_layer, trains=False),
        *(f"{model}_T{tokens}" for model in _MODELS for tokens in (64, 8192)),
    ),
    _family("moe_fp8", Layer, _scaled_layer, "deepseek_v3_T64", "deepseek_v3_T8192"),
    # The others' weights, with two contenders' gradients, do not fit in 80 GB.
    _family(
        "moe_train", Layer, partial(_layer, trains=True), "qwen3_next_T8192", "kimi_linear_T8192"
    ),
]


@torch.no_grad()
def _compile_peer(name: str) -> None:
    family, _, shape = name.partition("/")
    case = Layer.parse(shape)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    few_experts = replace(case, experts=case.k + 3)
    ids, upstream, inputs = few_experts.make(device, trains=family == "moe_train")
    step(_compiled_layer(ids), upstream, *inputs)


if __name__ == "__main__":
    _layers = [family for family in FAMILIES if family.name in ("moe", "moe_train")]
    _names = sys.argv[1:] or [f"{f.name}/{shape}" for f in _layers for shape in f.standard_shapes]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as _pool:
        list(_pool.map(_compile_peer, _names))
