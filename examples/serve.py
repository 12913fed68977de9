"""Serves one KDA layer: prefills a packed batch, and then decodes it under a CUDA graph.

The result is checked against one long prefill. With no GPU, it runs on the CPU without a graph.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

import merganser.torch as mg

HEADS, SIZE, WIDTH = 4, 128, 4
PROMPTS, STEPS, SLOTS = (300, 1, 77), 16, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# What a layer's input projection gives for each token: qkv, g, beta and the norm's gate.
Tokens = list[torch.Tensor]


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


class Layer:
    """The weights, and the pools that hold each request's states."""

    def __init__(self) -> None:
        self.conv_weight, self.norm_weight = normal(3 * HEADS * SIZE, WIDTH) / 2, normal(SIZE)
        self.options: dict[str, Any] = {
            "gate": "softplus",
            "a_log": normal(HEADS),
            "dt_bias": normal(HEADS, SIZE) - 4,
            "l2norm": True,
            "beta_sigmoid": True,
        }
        self.conv_pool = normal(SLOTS, WIDTH - 1, 3 * HEADS * SIZE)
        self.pool = normal(SLOTS, HEADS, SIZE, SIZE).float()

    def prefill(self, requests: list[Tokens], slots: torch.Tensor) -> list[torch.Tensor]:
        lengths = [len(request[0]) for request in requests]
        boundaries = torch.tensor([0, *accumulate(lengths)], device=DEVICE)
        qkv, g, beta, gate = (torch.cat(parts)[None] for parts in zip(*requests, strict=True))
        qkv, self.conv_pool[slots] = mg.causal_conv1d(
            qkv, self.conv_weight, activation="silu", cu_seqlens=boundaries
        )
        q, k, v = qkv.unflatten(-1, (3, HEADS, SIZE)).unbind(2)
        new = torch.full_like(slots, -1)  # These requests start from no state.
        out = mg.kda_prefill(
            q,
            k,
            v,
            g,
            beta,
            self.pool,
            cu_seqlens=boundaries,
            state_indices=new,
            write_indices=slots,
            **self.options,
        )
        normed = mg.rms_norm(out[0], self.norm_weight, gate=gate[0], gate_activation="sigmoid")
        return list(torch.split(normed, lengths))  # type: ignore[arg-type]

    def decode(self, tokens: Tokens, slots: torch.Tensor) -> torch.Tensor:
        qkv, g, beta, gate = tokens
        out: torch.Tensor = mg.kda_decode_step(
            qkv,
            g,
            beta,
            gate,
            self.conv_pool,
            self.pool,
            conv_weight=self.conv_weight,
            norm_weight=self.norm_weight,
            gate_activation="sigmoid",
            state_indices=slots,
            **self.options,
        )
        return out


def captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    if DEVICE == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return out.clone()

    return replay


def main() -> None:
    torch.manual_seed(0)
    layer = Layer()
    shapes = ((3 * HEADS * SIZE,), (HEADS, SIZE), (HEADS,), (HEADS, SIZE))
    requests = [[normal(length + STEPS, *shape) for shape in shapes] for length in PROMPTS]
    slots = torch.tensor([5, 0, 2], device=DEVICE)
    prompts = layer.prefill([[x[:-STEPS] for x in request] for request in requests], slots)

    # The graph has four rows, of which the last is padding.
    inputs = [normal(4, 1, *shape) for shape in shapes]
    rows = torch.cat([slots, slots.new_tensor([-1])])
    step = captured(lambda: layer.decode(inputs, rows))
    steps = []
    for position in range(-STEPS, 0):
        for buffer, parts in zip(inputs, zip(*requests, strict=True), strict=True):
            buffer[:3, 0] = torch.stack([x[position] for x in parts])
        steps.append(step())
    decoded = torch.cat(steps, dim=1)

    for row, whole in enumerate(layer.prefill(requests, slots)):
        errors = [
            float((got.float() - wanted.float()).norm() / wanted.float().norm())
            for got, wanted in ((prompts[row], whole[:-STEPS]), (decoded[row], whole[-STEPS:]))
        ]
        print(f"request {row}: prompt off by {errors[0]:.2%}, decoded tokens by {errors[1]:.2%}")
        if not all(error < 0.01 for error in errors):
            raise SystemExit("That is more than rounding.")
    print(f"Prefill and {STEPS} decode steps on {DEVICE} match one long prefill.")


if __name__ == "__main__":
    main()
