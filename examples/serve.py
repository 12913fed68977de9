"""Serves one KDA layer: prefills a packed batch, and then decodes it under a CUDA graph, first
token by token and then speculatively, with drafts of which some are rejected.

Plain decoding is checked against one long prefill, and speculation against plain decoding. With no
GPU, it runs on the CPU without a graph.
"""

import random
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

import torch

import merganser.torch as mg

HEADS, SIZE, WIDTH = 4, 128, 4
PROMPTS, STEPS, DRAFTS, SLOTS = (300, 1, 77), 16, 3, 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# What a layer's input projection gives for each token: qkv, g, beta and the norm's gate.
Tokens = list[torch.Tensor]
SHAPES = ((3 * HEADS * SIZE,), (HEADS, SIZE), (HEADS,), (HEADS, SIZE))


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
        self.conv_pool = normal(SLOTS, WIDTH - 1 + DRAFTS, 3 * HEADS * SIZE)
        self.pool = normal(SLOTS, HEADS, SIZE, SIZE).float()

    def prefill(self, requests: list[Tokens], slots: torch.Tensor) -> list[torch.Tensor]:
        lengths = [len(request[0]) for request in requests]
        boundaries = torch.tensor([0, *accumulate(lengths)], device=DEVICE)
        qkv, g, beta, gate = (torch.cat(parts)[None] for parts in zip(*requests, strict=True))
        qkv, self.conv_pool[slots, : WIDTH - 1] = mg.causal_conv1d(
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
        return list(torch.split(normed, lengths))

    def decode(
        self, tokens: Tokens, slots: torch.Tensor, accepted: torch.Tensor | None = None
    ) -> torch.Tensor:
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
            num_accepted=accepted,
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


def decode(layer: Layer, answers: list[Tokens], slots: torch.Tensor) -> torch.Tensor:
    """One token at a time. The graph has one more row than there are requests, which is padding."""
    inputs = [normal(len(slots) + 1, 1, *shape) for shape in SHAPES]
    rows = torch.cat([slots, slots.new_tensor([-1])])
    step = captured(lambda: layer.decode(inputs, rows))
    steps = []
    for position in range(STEPS):
        for buffer, parts in zip(inputs, zip(*answers, strict=True), strict=True):
            buffer[:-1, 0] = torch.stack([x[position] for x in parts])
        steps.append(step()[:-1])
    return torch.cat(steps, dim=1)


def speculate(layer: Layer, answers: list[Tokens], table: torch.Tensor) -> torch.Tensor:
    """Each step takes a token and DRAFTS guesses at the next ones. A request has a slot for the
    state after each, and the next step starts from that of the last right one."""
    inputs = [normal(len(table), 1 + DRAFTS, *shape) for shape in SHAPES]
    rows, accepted = table.clone(), torch.ones_like(table[:, 0])
    step = captured(lambda: layer.decode(inputs, rows, accepted))
    out, done = normal(len(table), STEPS, HEADS, SIZE), [0] * len(table)
    steps = rejected = 0
    while min(done) < STEPS:
        # In place of a draft model: a request's first few tokens are right, and the rest is noise.
        right = [min(random.randint(1, 1 + DRAFTS), STEPS - count) for count in done]
        for buffer, parts in zip(inputs, zip(*answers, strict=True), strict=True):
            buffer.normal_()
            for row, x in enumerate(parts):
                buffer[row, : right[row]] = x[done[row] : done[row] + right[row]]
        result = step()
        accepted.copy_(torch.tensor(right))
        for row, count in enumerate(right):
            out[row, done[row] : done[row] + count] = result[row, :count]
            done[row] += count
            rejected += 1 + DRAFTS - count if count else 0
            if done[row] == STEPS:
                rows[row] = -1  # A request that has ended becomes padding.
        steps += 1
    print(f"Speculation took {steps} steps, and rejected {rejected} drafts.")
    return out


def compare(what: str, got: Iterable[torch.Tensor], wanted: Iterable[torch.Tensor]) -> None:
    errors = [
        float((x.float() - y.float()).norm() / y.float().norm())
        for x, y in zip(got, wanted, strict=True)
    ]
    print(f"{what} are off by {', '.join(f'{error:.2%}' for error in errors)}")
    if not all(error < 0.01 for error in errors):
        raise SystemExit("That is more than rounding.")


def main() -> None:
    torch.manual_seed(0)
    random.seed(0)
    layer = Layer()
    requests = [[normal(length + STEPS, *shape) for shape in SHAPES] for length in PROMPTS]
    prompts = [[x[:-STEPS] for x in request] for request in requests]
    answers = [[x[-STEPS:] for x in request] for request in requests]
    table = torch.randperm(SLOTS, device=DEVICE).view(-1, 1 + DRAFTS)[: len(PROMPTS)]
    slots = table[:, 0]

    whole = layer.prefill(requests, slots)
    compare("Prompts", layer.prefill(prompts, slots), [x[:-STEPS] for x in whole])
    decoded = decode(layer, answers, slots)
    compare("Decoded tokens", decoded, [x[-STEPS:] for x in whole])
    print(f"Prefill and {STEPS} decode steps on {DEVICE} match one long prefill.")

    layer.prefill(prompts, slots)
    compare("Accepted tokens", speculate(layer, answers, table), decoded)
    print("Speculative decoding matches plain decoding.")


if __name__ == "__main__":
    main()
