"""A continuous-batching loop for a hybrid model: a KDA layer, and then one of paged attention.

Prompts are prefilled in chunks, and start from a cached prefix where there is one. Decoding is
speculative, with any number of drafts for each request, under one padded CUDA graph. At the end,
every request's logits are checked against one long prefill. With no GPU, it runs on the CPU.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import merganser.torch as mg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, HEADS, SIZE, TAPS = 8, 2, 128, 4
WIDTH = HEADS * SIZE
ROWS, DRAFTS, CHUNK, ANSWER = 3, 3, 96, 24
PAGE, PAGES = 16, 16  # tokens in a page, and pages for a request
PREFIX = [random.Random(n).randrange(VOCABULARY) for n in range(3 * PAGE)]
PREFIX_SLOT = ROWS * (1 + DRAFTS)  # after the rows' own


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def integers(values: Iterable[Any]) -> Tensor:
    return torch.tensor(list(values), device=DEVICE, dtype=torch.int32)


class Model:
    def __init__(self) -> None:
        self.embedding = normal(VOCABULARY, WIDTH)
        widths = (5 * WIDTH + 8, WIDTH, 3 * WIDTH, WIDTH, VOCABULARY)
        self.weights = [normal(width, WIDTH) / WIDTH**0.5 for width in widths]
        self.conv_weight, self.norm_weight = normal(3 * WIDTH, TAPS) / 2, normal(SIZE)
        self.rule: dict[str, Any] = {"gate": "softplus", "l2norm": True, "beta_sigmoid": True}
        self.rule |= {"a_log": normal(HEADS), "dt_bias": normal(HEADS, SIZE) - 4}
        self.conv_pool = normal(PREFIX_SLOT + 1, TAPS - 1 + DRAFTS, 3 * WIDTH)
        self.pool = normal(PREFIX_SLOT + 1, HEADS, SIZE, SIZE).float()
        self.caches = normal(2, (ROWS + 1) * PAGES, PAGE, HEADS, SIZE).unbind()

    def logits(self, tokens: Tensor, pages: Tensor, lengths: Tensor, **slots: Any) -> Tensor:
        """Of packed requests. `slots` say where their states are, and whether they decode."""
        x = self.embedding[tokens][None]
        into_kda, from_kda, into_attention, from_attention, head = self.weights
        x = x + mg.linear(self.kda(mg.linear(mg.rms_norm(x), into_kda), slots), from_kda)

        q, k, v = mg.linear(mg.rms_norm(x), into_attention).unflatten(2, (3, HEADS, -1)).unbind(2)
        k_cache, v_cache = self.caches
        boundaries = slots["cu_seqlens"]
        mg.append_to_cache(k, v, k_cache, v_cache, pages, lengths, cu_seqlens_q=boundaries)
        attended = mg.paged_attention(q, k_cache, v_cache, pages, lengths, cu_seqlens_q=boundaries)
        x = x + mg.linear(attended.flatten(2), from_attention)
        return mg.linear(mg.rms_norm(x), head)[0]

    def kda(self, projected: Tensor, slots: dict[str, Any]) -> Tensor:
        qkv, g, gate, rest = torch.split(projected, [3 * WIDTH, WIDTH, WIDTH, 8], dim=2)
        g, gate, beta = (
            g.unflatten(2, (HEADS, -1)),
            gate.unflatten(2, (HEADS, -1)),
            rest[..., :HEADS],
        )
        if "num_accepted" in slots:
            weights: dict[str, Any] = {
                "conv_weight": self.conv_weight,
                "norm_weight": self.norm_weight,
            }
            out = mg.kda_decode_step(
                qkv, g, beta, gate, self.conv_pool, self.pool, **weights, **slots, **self.rule
            )
        else:
            qkv = mg.causal_conv1d_prefill(
                qkv, self.conv_weight, None, self.conv_pool, activation="silu", **slots
            )
            q, k, v = qkv.unflatten(2, (3, HEADS, -1)).unbind(2)
            out = mg.kda_prefill(q, k, v, g, beta, self.pool, **slots, **self.rule)
            out = mg.rms_norm(out, self.norm_weight, gate=gate)
        return out.flatten(2)


@dataclass
class Request:
    tokens: list[int]
    """The prompt, and then what has been sampled."""
    slots: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    source: int = -1
    """The slot that its next chunk starts from, or none."""
    done: int = 0
    """Tokens in its states and pages."""
    accepted: int = 1
    logits: list[Tensor] = field(default_factory=list)
    """That each token was sampled from."""

    def take(self, row: int) -> None:
        self.slots = list(range(row * (1 + DRAFTS), (row + 1) * (1 + DRAFTS)))
        self.pages = list(range(row * PAGES, (row + 1) * PAGES))

    def sample(self, logits: Tensor) -> int:
        self.logits.append(logits)
        self.tokens.append(int(logits.argmax()))
        return self.tokens[-1]


def prefill(model: Model, requests: list[Request], budget: int, checkpoint: int = -1) -> Tensor:
    """The next chunk of each prompt. The first request leaves its prefix in slot `checkpoint`."""
    chunks = [r.tokens[r.done : r.done + budget // len(requests)] for r in requests]
    boundaries = [0, *accumulate(map(len, chunks))]
    logits = model.logits(
        integers(token for chunk in chunks for token in chunk),
        integers(r.pages for r in requests),
        integers(r.done + len(chunk) for r, chunk in zip(requests, chunks, strict=True)),
        cu_seqlens=integers(boundaries),
        state_indices=integers(r.source for r in requests),
        write_indices=integers(r.slots[0] for r in requests),
        checkpoint_indices=integers([checkpoint] + [-1] * (len(requests) - 1)),
        checkpoint_offsets=integers(len(PREFIX) - r.done for r in requests),
    )
    for request, chunk, end in zip(requests, chunks, boundaries[1:], strict=True):
        request.done, request.source = request.done + len(chunk), request.slots[0]
        if request.done == len(request.tokens):
            request.sample(logits[end - 1])
    return logits


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    if DEVICE == "cpu":
        return step
    step()  # Every row is still padding.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()

    def replay() -> Tensor:
        graph.replay()
        return out.clone()

    return replay


class Decoder:
    """One graph for any batch: rows without tokens, and tokens of no row, are padding."""

    def __init__(self, model: Model) -> None:
        shapes = {"tokens": [ROWS * (1 + DRAFTS)], "pages": [ROWS, PAGES], "lengths": [ROWS]}
        shapes |= {"cu_seqlens": [ROWS + 1], "num_accepted": [ROWS]}
        shapes |= {"state_indices": [ROWS, 1 + DRAFTS]}
        self.inputs = {name: integers([0]).new_zeros(shape) for name, shape in shapes.items()}
        self.step = captured(lambda: model.logits(**self.inputs))

    def decode(self, requests: list[Request]) -> None:
        # In place of a draft model: a few random guesses follow each request's last token.
        guesses = [random.choices(range(VOCABULARY), k=random.randint(0, DRAFTS)) for _ in requests]
        rows = [[r.tokens[-1], *drafts] for r, drafts in zip(requests, guesses, strict=True)]
        boundaries = [0, *accumulate(map(len, rows + [[]] * (ROWS - len(rows))))]
        for name, values in {
            "tokens": [token for row in rows for token in row],
            "pages": [r.pages for r in requests],
            "lengths": [r.done + len(row) for r, row in zip(requests, rows, strict=True)],
            "cu_seqlens": boundaries,
            "num_accepted": [r.accepted for r in requests],
            "state_indices": [r.slots for r in requests],
        }.items():
            given = integers(values)  # type: ignore[arg-type]
            self.inputs[name][: len(given)] = given
        logits = self.step()
        for request, drafts, first in zip(requests, guesses, boundaries, strict=False):
            for request.accepted, draft in enumerate([*drafts, None], 1):
                if request.sample(logits[first + request.accepted - 1]) != draft:
                    break
            request.done += request.accepted


def serve(model: Model, requests: list[Request]) -> None:
    decoder, waiting = Decoder(model), requests[::-1]
    running: dict[int, Request] = {}
    prefix_pages = list(range(ROWS * PAGES, ROWS * PAGES + len(PREFIX) // PAGE))
    hits = steps = 0
    while waiting or running:
        # One request is admitted in each round. The first fills the cache, in its first chunk.
        is_first, free = len(waiting) == len(requests), set(range(ROWS)) - set(running)
        if waiting and free:
            running[min(free)] = request = waiting.pop()
            request.take(min(free))
            if request.tokens[: len(PREFIX)] == PREFIX:
                request.pages[: len(prefix_pages)] = prefix_pages
                if not is_first:
                    request.source, request.done, hits = PREFIX_SLOT, len(PREFIX), hits + 1
        if prompts := [r for r in running.values() if not r.logits]:
            prefill(model, prompts, CHUNK, PREFIX_SLOT if is_first else -1)
        if answers := [r for r in running.values() if r.logits]:
            decoder.decode(answers)
            steps += len(answers)
        running = {row: r for row, r in running.items() if len(r.logits) < ANSWER}
    drafts = sum(len(r.logits) - 1 for r in requests) - steps
    print(f"Of {len(requests)} requests, {hits} started from the cached prefix.")
    print(f"{drafts} drafts were accepted in {steps} steps of a request.")


def main() -> None:
    torch.manual_seed(0)
    random.seed(0)
    starts = ((PREFIX, 130), (PREFIX, 1), (PREFIX[:5], 72), (PREFIX, 20), (PREFIX, 101))
    requests = [Request(start + random.choices(range(VOCABULARY), k=n)) for start, n in starts]
    model = Model()
    serve(model, requests)
    for request in requests:
        whole = Request(request.tokens[:-1])
        whole.take(0)
        wanted = prefill(model, [whole], len(whole.tokens))[-len(request.logits) :].float()
        error = float((torch.stack(request.logits) - wanted).norm() / wanted.norm())
        if not error < 0.02:
            raise SystemExit(f"A request's logits are off by {error:.2%}, more than rounding.")
    print(f"All logits on {DEVICE} match one long prefill.")


if __name__ == "__main__":
    main()
