"""TokenSpeed's kernel registry, filled by its own plug-in loader."""

import os
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import accumulate
from unittest import mock

import torch

from cases import decode, kda
from engines.loading import loading
from engines.scenario import SIZE, Scenario, gate_options, integers, normal_on, on_cpu

DISTRIBUTION = "tokenspeed-kernel"
OPS = "tokenspeed_kernel.ops.attention"
REAL = [
    *(f"tokenspeed_kernel.{x}" for x in ("platform", "registry", "selection", "signature")),
    *(f"tokenspeed_kernel.{x}" for x in ("plugins", "profiling", "thirdparty.cutedsl_kda")),
    *(f"{OPS}.gdn{x}" for x in ("", ".triton", "._triton*")),
    *(f"{OPS}.kda{x}" for x in ("", ".triton", ".cute_dsl", "._prefill_capacity", "._triton.fla")),
]
OVERRIDE = "TOKENSPEED_KERNEL_OVERRIDE_ATTENTION_KDA_PAGED_PREFILL"


def stand_ins():
    """TokenSpeed has a build of Triton under another name."""
    triton = import_module("triton")
    names = {"triton": triton, "tl": triton.language, "proton": None}
    libdevice = import_module("triton.language.extra.libdevice")
    return {"tokenspeed_kernel._triton": names | {"libdevice": libdevice}}


@contextmanager
def loaded(capability=(9, 0), plugins=True, parts="delta", families=("gdn", "kda"), real=REAL):
    plugin = "merganser.integrations.tokenspeed"
    with loading(("tokenspeed_kernel",), real, stand_ins(), plugin, parts):
        platform = import_module("tokenspeed_kernel.platform")
        card = platform.PlatformInfo(
            "nvidia",
            platform.ArchVersion(*capability),
            "GPU",
            1,
            80 << 30,
            3e3,
            132,
            2048,
            228 << 10,
        )
        platform.Platform.override(card)
        platform.pdl_enabled(False)
        for family in families:
            import_module(f"{OPS}.{family}")
        if plugins:
            import_module("tokenspeed_kernel.plugins").discover_plugins()
        yield


def operands(shape, key_heads, sizes, device):
    normal, heads = normal_on(device), sizes.heads
    counts = {"q": key_heads, "k": key_heads, "v": heads}
    qkv = {name: normal(*shape, n, SIZE, dtype=sizes.dtype) for name, n in counts.items()}
    return normal, qkv, integers([0, *accumulate(sizes.prompts)], device, torch.int64)


def kda_prefill(sizes, device, solution="fla", padding=0):
    """The runtime always names one of its own solutions. Only under a graph is there padding."""
    ops, heads, tokens = import_module(f"{OPS}.kda"), sizes.heads, sum(sizes.prompts) + padding
    normal, qkv, boundaries = operands((1, tokens), heads, sizes, device)
    g, beta = (normal(1, tokens, heads, *x, dtype=sizes.dtype) for x in ([SIZE], []))
    for x in (*qkv.values(), g, beta):
        x[:, tokens - padding :] = torch.nan
    gates = normal(heads) / 2, normal(heads * SIZE) - 3
    first, last = normal(2, len(sizes.prompts), heads, SIZE, SIZE)
    call = {"initial_state": first, "cu_seqlens": boundaries}
    capacity = ops.KdaPrefillCapacity(tokens, len(first)) if padding else None
    hints = {"cu_seqlens_cpu": boundaries.cpu(), "capacity": capacity, "inputs_packed": False}

    def ours():
        given = *qkv.values(), g, beta, *gates
        result = ops.kda_paged_prefill(*given, **call, **hints, solution=solution)
        last.copy_(result.final_state)
        return result.out

    def theirs():
        with mock.patch.dict(os.environ, {OVERRIDE: ""}):
            return ours()

    def expected():
        return kda.reference(*qkv.values(), g, beta, **call, **gate_options(*gates, -5.0))

    return Scenario(ours, theirs, expected, [last])


def gdn_prefill(sizes, device):
    heads, tokens = sizes.heads, sum(sizes.prompts)
    normal, qkv, boundaries = operands((1, tokens), heads // 2, sizes, device)
    first, last = normal(2, len(sizes.prompts), heads, SIZE, SIZE)
    call = qkv | {"initial_state": first, "cu_seqlens": boundaries, "scale": SIZE**-0.5}
    call["g"] = -(normal(1, tokens, heads) - 3).exp()
    call["beta"] = normal(1, tokens, heads, dtype=sizes.dtype).sigmoid()

    def run(solution):
        prefill = import_module(f"{OPS}.gdn").gdn_chunk_prefill
        result = prefill(**call, qk_l2norm=True, solution=solution)
        last.copy_(result.final_state)
        return result.out

    expected = partial(kda.reference, **call, l2norm=True, state_layout="vk")
    return Scenario(partial(run, None), partial(run, "triton"), expected, [last])


def gdn_decode(sizes, device):
    heads, rows = sizes.heads, sizes.rows
    normal, qkv, _ = operands((rows, 1), heads // 2, sizes, device)
    a, b = normal(2, rows, 1, heads, dtype=sizes.dtype)
    gates = {"A_log": normal(heads) / 2, "dt_bias": normal(heads) - 3}
    pool = normal(rows + 2, heads, SIZE, SIZE)
    # The first row moves on to a new page.
    reads, writes = (integers([x, *range(2, rows + 1)], device) for x in (1, rows + 1))
    slots = {"initial_state_indices": reads, "output_state_indices": writes}
    step = import_module(f"{OPS}.gdn").gdn_decode_step
    run = partial(step, **qkv, a=a, b=b, initial_state=pool, **gates, **slots)

    def expected():
        given = {"g": a, "beta": b, "state": pool, "state_indices": reads, "write_indices": writes}
        return decode.reference(**on_cpu(qkv | given), **gate_options(*gates.values(), None))

    return Scenario(run, partial(run, solution="triton"), expected, [pool])


SCENARIOS = {"kda-prefill": kda_prefill, "gdn-prefill": gdn_prefill, "gdn-decode": gdn_decode}
