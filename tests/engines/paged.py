"""A batch of requests with a paged cache, for any engine."""

from itertools import accumulate
from types import SimpleNamespace

import torch

from engines.scenario import integers

PAGE = 16
MOST_KEYS = 32768


def batch(queries, sizes, device):
    """Requests of unequal lengths in shuffled pages. The table is as wide as a server's."""
    lengths = [n and n + sizes.context + 7 * (row % 5) for row, n in enumerate(queries)]
    counts = [-(-n // PAGE) for n in lengths]
    order = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
    table = torch.zeros(len(queries), MOST_KEYS // PAGE, dtype=torch.int32)
    slots = []
    for row, pages, n, length in zip(table, order.split(counts), queries, lengths, strict=True):
        row[: len(pages)] = pages
        keys = torch.arange(length - n, length)
        slots.append(pages[keys // PAGE] * PAGE + keys % PAGE)
    return SimpleNamespace(
        pages=sum(counts) + 1,
        slots=torch.cat(slots).to(device),
        tables={
            "page_table": table.to(device),
            "kv_lens": integers(lengths, device),
            "cu_seqlens_q": integers([0, *accumulate(queries)], device),
        },
    )


def queries_for(step, sizes):
    """How many each request has."""
    rows = [4 if step == "verify" else 1] * sizes.rows
    return [*rows, *sizes.prompts] if step == "prefill" else rows


def key_heads(sizes):
    return max(sizes.heads // 4, 1)
