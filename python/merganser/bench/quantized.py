"""Products with weights of 4 and 8 bits, and layers of experts at a few tokens.

A format is <name>[_g<group size>]. A product's shape is <format>_<M>x<N>x<K>, or for groups
<format>_E<experts>_K<depth>_N<columns>_M<rows>. A small layer's is <model>[_<format>]_T<tokens>,
where the model is a name or [gpt_oss_]D<hidden>_E<experts>_K<k>_I<width>. gpt-oss has biases and
its own gate. There, a bare "fp8" has blocks of scales and float8 activations.

The families that end in _fp8 have precision="fp8". The peer is PyTorch in bfloat16.
A product or a layer whose shape ends in _invariant has batch_invariant=True.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch

import merganser.torch as mg
from merganser import QuantizedWeight
from merganser.bench.case import (
    Family,
    Outputs,
    Workload,
    or_invariant,
    parse_sizes,
    sized_family,
    step,
)
from merganser.bench.experts import (
    ROUNDING,
    Layer,
    Product,
    Source,
    expected_product,
    unscaled,
)
from merganser.ops.quantized import Precision

_FORMAT = r"(int4|mxfp4|nvfp4|int8|fp8)(?:_g([1-9]\d*))?"
_MODELS = {
    "qwen3_next": "D2048_E512_K10_I512",
    "qwen3_next_tp4": "D2048_E512_K10_I128",
    "deepseek_tp8": "D7168_E256_K8_I256",
    "gpt_oss_20b": "D2880_E32_K4_I2880",
}
_CALLS = 16  # of a small layer, in one graph
_MOST_BYTES = 16 << 30  # of the calls' weights in bfloat16

Quantize = Callable[[torch.Tensor], QuantizedWeight]
MakeWorkload = Callable[[torch.device, str | None], Workload]


def _quantizer(format: Any, group_size: str | None) -> Quantize:
    return partial(mg.quantize_weight, format=format, group_size=int(group_size or 0) or None)


def _family(
    name: str, make: Callable[..., Workload], parse: Callable[[str], Any], *shapes: str, on_cpu: str
) -> Family:
    """Of a format and then what `parse` takes."""

    def parse_all(shape: str) -> MakeWorkload:
        match = re.fullmatch(f"{_FORMAT}_(.*)", shape)
        if match is None:
            raise ValueError("expected int4, mxfp4, nvfp4, int8 or fp8, then [_g<G>] and a shape")
        return partial(make, _quantizer(match[1], match[2]), parse(match[3]))

    return Family(name, shapes, (on_cpu,), parse_all)


def _rounded(x: torch.Tensor, precision: Precision | None) -> torch.Tensor:
    if precision is None:
        return x.float()
    values, scales = mg.quantize_fp8(x)
    return values.float() * scales


def _flops(precision: Precision | None) -> int:
    """Of a multiplication and an addition. Tensor cores take float8 at twice the rate."""
    return 1 if precision else 2


def _linear(
    quantize: Quantize,
    sizes: Sequence[int],
    device: torch.device,
    implementation: str | None,
    trains: bool = False,
    precision: Precision | None = None,
    batch_invariant: bool = False,
) -> Workload:
    (m, n, k), source = sizes, Source(device)
    x, packed = source.normal(m, k), quantize(source.weight(1, n, k)[0])
    upstream = source.normal(m, n) if trains else None
    weight, passes = mg.dequantize_weight(packed), 2 if trains else 1
    exact = mg.dequantize_weight(packed, torch.float32)
    ours = partial(
        mg.linear,
        weight=packed,
        implementation=implementation,
        precision=precision,
        batch_invariant=batch_invariant,
    )
    return Workload(
        ours=partial(step, ours, upstream, x),
        peers={"torch": lambda: partial(step, lambda x: x @ weight.T, upstream, x)},
        expected=step(
            lambda x: x @ exact.T,
            None if upstream is None else upstream.float(),
            _rounded(x, precision),
        ),
        tolerance=2 * ROUNDING,
        least_bytes=passes * (x.nbytes + 2 * m * n + packed.nbytes),
        flops=passes * _flops(precision) * m * n * k,
    )


def _grouped(
    quantize: Quantize,
    case: Product,
    device: torch.device,
    implementation: str | None,
    precision: Precision | None = None,
    batch_invariant: bool = False,
) -> Workload:
    source = Source(device)
    sizes = source.group_sizes(case.experts, case.m, case.skewed)
    x, packed = source.normal(case.m, case.k), quantize(source.weight(case.experts, case.n, case.k))
    weight, ends = mg.dequantize_weight(packed), sizes.cumsum(0).int()
    weight_bytes = int(sizes.count_nonzero()) * packed.nbytes // case.experts
    return Workload(
        ours=lambda: (
            mg.grouped_gemm(
                x,
                packed,
                sizes,
                implementation=implementation,
                precision=precision,
                batch_invariant=batch_invariant,
            ),
        ),
        peers={"torch": lambda: lambda: (torch._grouped_mm(x, weight.mT, ends),)},
        expected=expected_product(
            _rounded(x, precision), mg.dequantize_weight(packed, torch.float32), sizes, None
        ),
        tolerance=2 * ROUNDING,
        least_bytes=x.nbytes + 2 * case.m * case.n + weight_bytes,
        flops=_flops(precision) * case.m * case.n * case.k,
    )


def _round_trip(
    quantize: Quantize, sizes: Sequence[int], device: torch.device, implementation: str | None
) -> Workload:
    """Quantises and dequantises. What is expected is the weight itself."""
    weight = Source(device).weight(1, *sizes)[0]
    packed = quantize(weight)
    chosen = {"implementation": implementation}
    return Workload(
        ours=lambda: (mg.dequantize_weight(partial(quantize, **chosen)(weight), **chosen),),
        peers={},
        expected=(weight.float(),),
        tolerance=2**-4 if packed.format.endswith("8") else 0.2,
        least_bytes=2 * (weight.nbytes + packed.nbytes),
    )


def _pack(device: torch.device, implementation: str | None, rows: int, columns: int) -> Workload:
    """Of int8, whose values PyTorch can state."""
    source = Source(device)
    codes = source.normal(rows, columns, deviation=30).clamp(-128, 127).to(torch.int8)
    scales = source.normal(rows, 1).float()
    pack = partial(mg.pack_weight, codes, scales, format="int8", implementation=implementation)
    packed = pack()

    def comparable(outputs: Outputs) -> Outputs:
        timed = replace(packed, _codes=outputs[0], _scales=outputs[1])
        return (mg.dequantize_weight(timed, torch.float32),)

    return Workload(
        ours=lambda: pack()._arrays()[:2],
        peers={},
        expected=(codes * scales,),
        tolerance=0,
        least_bytes=2 * packed.nbytes,
        comparable=comparable,
    )


class _Experts:
    """A layer's weights: as `moe` takes them, and in bfloat16."""

    def __init__(self, case: Layer, source: Source, quantize: Quantize | str, is_gpt_oss: bool):
        shapes = {"gate_up": (2 * case.width, case.hidden), "down": (case.hidden, case.width)}
        self.arguments: dict[str, Any] = {}
        self.plain = []
        for name, shape in shapes.items():
            self.arguments[name] = weight = source.weight(case.experts, *shape)
            if callable(quantize):
                self.arguments[name] = quantize(weight)
                weight = mg.dequantize_weight(self.arguments[name])
            elif quantize:
                values, scales = mg.quantize_fp8(weight, granularity="block")
                self.arguments |= {name: values, f"{name}_scale": scales}
                for expert, own in enumerate(map(unscaled, values, scales)):
                    weight[expert] = own
            self.plain.append(weight)
            if is_gpt_oss:
                self.arguments[f"{name}_bias"] = source.normal(case.experts, shape[0])
        self.bytes_of_one = sum(x.nbytes for x in self.arguments.values()) // case.experts
        if is_gpt_oss:
            self.arguments |= {"activation": "swiglu_oai", "gate_layout": "interleaved"}

    def layer(
        self,
        multiply: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """In PyTorch. `multiply` takes sorted rows, a weight and the rows' experts."""
        experts, order = ids.flatten().sort()
        z = multiply(x[order // ids.shape[1]], self.plain[0], experts)
        if "down_bias" in self.arguments:
            z = z + self.arguments["gate_up_bias"][experts]
            gate, up = z[:, ::2].clamp(max=7), z[:, 1::2].clamp(-7, 7)
            hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
            y = multiply(hidden, self.plain[1], experts) + self.arguments["down_bias"][experts]
        else:
            gate, up = z.chunk(2, -1)
            y = multiply(torch.nn.functional.silu(gate) * up, self.plain[1], experts)
        terms: torch.Tensor = y[order.argsort().view_as(ids)] * weights[..., None]
        return terms.sum(1).to(x.dtype)


def _in_float32(rows: torch.Tensor, weight: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    used, counts = experts.unique(return_counts=True)
    groups = zip(rows.split(counts.tolist()), used.tolist(), strict=True)
    return torch.cat([own @ weight[expert].float().T for own, expert in groups])


def _grouped_mm(rows: torch.Tensor, weight: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    every = torch.arange(len(weight), device=rows.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    return torch._grouped_mm(rows, weight.mT, ends)


def _small_layer(
    case: Layer,
    quantize: Quantize | str,
    is_gpt_oss: bool,
    device: torch.device,
    implementation: str | None,
    batch_invariant: bool = False,
) -> Workload:
    """The calls take turns among as many layers as fit, and draw different experts from each."""
    source = Source(device)
    layer_bytes = 6 * prod((case.experts, case.width, case.hidden))
    count = min(max(_MOST_BYTES // layer_bytes, 1), _CALLS)
    layers = [_Experts(case, source, quantize, is_gpt_oss) for _ in range(count)]
    calls = []
    for index in range(_CALLS):
        ids, weights = source.routing(case.tokens, case.experts, case.k)
        calls.append((layers[index % count], source.normal(case.tokens, case.hidden), ids, weights))

    layer = partial(mg.moe, implementation=implementation, batch_invariant=batch_invariant)

    def ours() -> Outputs:
        return tuple(
            layer(x, expert_ids=ids, weights=weights, **w.arguments) for w, x, ids, weights in calls
        )

    weight_bytes = sum(len(ids.unique()) * w.bytes_of_one for w, _, ids, _ in calls) // _CALLS
    is_scaled = quantize == "fp8"  # Tensor cores take that at twice the rate.
    return Workload(
        ours=ours,
        peers={"torch": lambda: lambda: tuple(w.layer(_grouped_mm, *rest) for w, *rest in calls)},
        expected=tuple(w.layer(_in_float32, x.float(), *rest) for w, x, *rest in calls),
        # What is expected rounds neither x nor the hidden layer to float8.
        tolerance=2**-4 if is_scaled else 3 * ROUNDING,
        least_bytes=4 * case.tokens * case.hidden + weight_bytes,
        flops=(3 if is_scaled else 6) * case.tokens * case.k * case.hidden * case.width,
        calls=_CALLS,
    )


def _parse_small_layer(shape: str) -> MakeWorkload:
    match = re.fullmatch(rf"({'|'.join(_MODELS)}|(?:gpt_oss_)?D.*?)(?:_{_FORMAT})?_(T\d+)", shape)
    if match is None:
        raise ValueError(
            f"expected <model>[_<format>]_T<tokens>, where the model is {', '.join(_MODELS)} or "
            "[gpt_oss_]D<hidden>_E<experts>_K<k>_I<width>"
        )
    model, format, group_size, tokens = match.groups()
    is_packed = group_size or format not in (None, "fp8")
    return partial(
        _small_layer,
        Layer.parse(f"{_MODELS.get(model, model.removeprefix('gpt_oss_'))}_{tokens}"),
        _quantizer(format, group_size) if is_packed else format or "",
        model.startswith("gpt_oss"),
    )


_parse_product = partial(parse_sizes, count=3, expected="<format>_<M>x<N>x<K>")
FOLDER = "gemm"
_PRODUCTS = [
    _family(
        "quant_linear",
        _linear,
        _parse_product,
        "mxfp4_16x28672x8192",
        "int4_g128_1x7168x7168",
        "int4_g128_128x28672x8192",
        "nvfp4_4096x8192x8192",
        on_cpu="int4_g128_16x512x512",
    ),
    _family(
        "quant_linear_train",
        partial(_linear, trains=True),
        _parse_product,
        "int4_g128_4096x8192x8192",
        on_cpu="nvfp4_64x256x256",
    ),
    _family(
        "quant_grouped",
        _grouped,
        Product.parse,
        "int4_g128_E128_K2048_N1536_M512",
        "int4_g128_E128_K2048_N1536_M65536",
        on_cpu="mxfp4_E8_K128_N128_M64",
    ),
    _family(
        "quant_linear_fp8",
        partial(_linear, precision="fp8"),
        _parse_product,
        "int4_g128_128x28672x8192",
        "int4_g128_4096x8192x8192",
        on_cpu="int4_g128_64x256x256",
    ),
    _family(
        "quant_grouped_fp8",
        partial(_grouped, precision="fp8"),
        Product.parse,
        "int4_g128_E128_K2048_N1536_M65536",
        on_cpu="int4_g128_E8_K128_N128_M64",
    ),
]
FAMILIES = [
    *map(or_invariant, _PRODUCTS),
    _family(
        "quant_round_trip",
        _round_trip,
        partial(parse_sizes, count=2, expected="<format>_<N>x<K>"),
        "nvfp4_28672x8192",
        on_cpu="nvfp4_256x256",
    ),
    sized_family("quant_pack", "<N>x<K>", _pack, "28672x8192", on_cpu="256x256"),
    or_invariant(
        Family(
            "small_moe",
            (
                "qwen3_next_T1",
                "qwen3_next_fp8_T1",
                "qwen3_next_tp4_fp8_T1",
                "qwen3_next_tp4_fp8_T64",
                "deepseek_tp8_fp8_T1",
                "gpt_oss_20b_mxfp4_T1",
            ),
            ("D128_E4_K2_I64_mxfp4_T1",),
            _parse_small_layer,
            folder="moe",
        )
    ),
]
