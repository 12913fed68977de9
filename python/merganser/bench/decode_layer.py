"""A whole linear-attention layer of Qwen3-Next in bfloat16, on one token for each row.

A shape is <model>_B<rows>, where the model is a name or
D<hidden>_H<key heads>_HV<value heads>_E<experts>_K<k>_I<width>. The time is that of one of 16
layers in a graph, each with its own inputs, weights and states.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

import merganser.torch as mg
from merganser.bench.case import Family, Outputs, Workload
from merganser.bench.decode import (
    CALLS,
    HEAD_SIZE,
    Inputs,
    Shape,
    plain_step,
    pools_of,
    restorer,
    step_inputs,
)
from merganser.bench.experts import ROUNDING, Source

_MODELS = {"qwen3_next": "D2048_H16_HV32_E512_K10_I512"}
_SHAPE = re.compile("_".join(rf"{x}([1-9]\d*)" for x in ("D", "H", "HV", "E", "K", "I", "B")))
# Sixteen would take 52 GB. Layers that share a set are too far apart to find it in L2.
_SETS_OF_EXPERTS = 4
_PROJECTED = ("qkv", "norm_gate", "beta", "g")
_F = torch.nn.functional


class _Sizes(NamedTuple):
    hidden: int
    key_heads: int
    heads: int
    experts: int
    k: int
    width: int
    batch: int


class _Layer:
    """The last of its experts is the shared one."""

    def __init__(self, sizes: _Sizes, source: Source, experts: Outputs) -> None:
        batch, hidden = sizes.batch, sizes.hidden
        self.k = sizes.k
        self.gate_up, self.down = experts
        self.step = step_inputs(False, Shape(batch, sizes.key_heads, sizes.heads), source.generator)
        self.widths = [self.step.pop(name)[0].numel() for name in _PROJECTED]
        self.x, self.residual = source.normal(2, batch, 1, hidden).unbind()
        self.norms = source.normal(2, hidden, deviation=0.1).unbind()
        self.in_weight = source.weight(1, sum(self.widths), hidden)[0]
        self.out_weight = source.weight(1, hidden, sizes.heads * HEAD_SIZE)[0]
        self.router = source.weight(1, sizes.experts, hidden)[0]
        self.shared_gate = source.weight(1, 1, hidden)[0]

    def _step_arguments(self, projected: torch.Tensor) -> Inputs:
        parts = dict(zip(_PROJECTED, projected.split(self.widths, -1), strict=True))
        return self.step | parts | {"norm_gate": parts["norm_gate"].unflatten(-1, (-1, HEAD_SIZE))}

    def run(self, implementation: str | None) -> tuple[Outputs, torch.Tensor]:
        """The outputs, and the experts chosen. The step and `route` have one variant a device."""
        norm = partial(mg.rms_norm, weight_offset=1.0, implementation=implementation)
        linear = partial(mg.linear, implementation=implementation)
        x, residual = norm(self.x, self.norms[0], residual=self.residual)
        x = mg.gated_delta_rule_decode_step(**self._step_arguments(linear(x, self.in_weight)))
        x, residual = norm(linear(x.flatten(2), self.out_weight), self.norms[1], residual=residual)
        shared = linear(x, self.shared_gate, activation="sigmoid")
        weights, ids = mg.route(linear(x, self.router), self.k)
        out = mg.moe(
            x,
            self.gate_up,
            self.down,
            ids,
            weights,
            shared_weights=shared,
            implementation=implementation,
        )
        return (out, residual, weights, *pools_of(self.step)), ids

    def expected(self, ids: torch.Tensor) -> Outputs:
        """In float32. Rounding may swap two experts that nearly tie, so this uses those of `ids`.
        It expects the routing weights of the best experts, which show any other wrong choice."""

        def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return _F.rms_norm(x, weight.shape, 1 + weight.float(), eps=1e-6)

        residual = self.x.float() + self.residual
        projected = norm(residual, self.norms[0]) @ self.in_weight.float().T
        mixed, *pools = plain_step(self._step_arguments(projected))
        residual = residual + mixed.flatten(2) @ self.out_weight.float().T
        x = norm(residual, self.norms[1])
        logits, chosen = x @ self.router.float().T, ids.long()
        routed = torch.zeros_like(logits).scatter(-1, chosen, logits.gather(-1, chosen).softmax(-1))
        weights = torch.cat([routed, (x @ self.shared_gate.float().T).sigmoid()], -1)
        out = torch.zeros_like(x)
        for expert in (*ids.flatten().unique().tolist(), -1):
            gate, up = (x @ self.gate_up[expert].float().T).chunk(2, -1)
            out += weights[..., expert, None] * (_F.silu(gate) * up) @ self.down[expert].float().T
        return out, residual, logits.topk(self.k).values.softmax(-1), *pools

    def matrices(self, experts: int) -> list[torch.Tensor]:
        """The dense ones, and as many as so many routed experts and the shared one have."""
        dense = [self.in_weight, self.out_weight, self.router, self.shared_gate]
        return [*dense, self.gate_up[: experts + 1], self.down[: experts + 1]]

    def least_bytes(self, ids: torch.Tensor) -> int:
        read = [x for x in self.step.values() if isinstance(x, torch.Tensor)]
        read += [*self.norms, *self.matrices(len(ids.unique()))]
        return sum(x.nbytes for x in (*read, *pools_of(self.step))) + 4 * self.x.nbytes


def _layers(sizes: _Sizes, device: torch.device, implementation: str | None) -> Workload:
    source = Source(device)
    shapes = (2 * sizes.width, sizes.hidden), (sizes.hidden, sizes.width)
    sets = [
        tuple(source.weight(sizes.experts + 1, *shape) for shape in shapes)
        for _ in range(_SETS_OF_EXPERTS)
    ]
    layers = [_Layer(sizes, source, sets[index % len(sets)]) for index in range(CALLS)]
    restore = restorer([layer.step for layer in layers])
    choices = [(layer, layer.run(implementation)[1]) for layer in layers]
    restore()
    return Workload(
        ours=lambda: tuple(x for layer in layers for x in layer.run(implementation)[0]),
        peers={},
        expected=tuple(x for layer, ids in choices for x in layer.expected(ids)),
        # What is expected has none of the dozen roundings between the operators.
        tolerance=4 * ROUNDING,
        least_bytes=sum(layer.least_bytes(ids) for layer, ids in choices) // CALLS,
        flops=2 * sizes.batch * sum(x.numel() for x in layers[0].matrices(sizes.k)),
        restore=restore,
        calls=CALLS,
    )


def _parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
    model, _, rows = shape.rpartition("_")
    match = _SHAPE.fullmatch(f"{_MODELS.get(model, model)}_{rows}")
    if match is None:
        raise ValueError(
            f"expected <model>_B<rows>, where the model is {', '.join(_MODELS)} or "
            "D<hidden>_H<key heads>_HV<value heads>_E<experts>_K<k>_I<width>"
        )
    sizes = _Sizes(*map(int, match.groups()))
    if sizes.heads % sizes.key_heads or sizes.k > sizes.experts:
        raise ValueError("expected HV to be a multiple of H, and K to be at most E")
    return partial(_layers, sizes)


FOLDER = "delta"
FAMILIES = [Family("decode_layer", ("qwen3_next_B1",), ("D128_H1_HV2_E16_K4_I64_B2",), _parse)]
