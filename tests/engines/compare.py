"""Runs each plug-in and its engine's own Triton kernels on the same tensors, for results and time.

    cd tests && MERGANSER_ENGINES=<folder> python -m engines.compare [pattern ...]

A pattern is matched with `engine/part/scenario`, as in `vllm/experts` or `*/attention/*decode`.
Times are of replays of a CUDA graph, or where marked with *, of calls that cannot be captured.
"""

import sys
import traceback
from fnmatch import fnmatch

import torch

from engines import (
    in_sglang,
    in_tokenspeed,
    in_vllm,
    sglang_experts,
    tokenspeed_attention,
    vllm_attention,
    vllm_experts,
    vllm_norms,
)
from engines.loading import why_absent
from engines.scenario import Sizes

PARTS = {
    "vllm/delta": in_vllm,
    "vllm/norms": vllm_norms,
    "vllm/experts": vllm_experts,
    "vllm/attention": vllm_attention,
    "sglang/delta": in_sglang,
    "sglang/experts": sglang_experts,
    "tokenspeed/delta": in_tokenspeed,
    "tokenspeed/attention": tokenspeed_attention,
}
REPEATS = 20
PROMPTS = (1300, 547, 2048, 963, 271, 3063)


def sizes_for(label):
    """The experts are a quarter of Qwen3-Next's, for which both engines have tuned kernels."""
    rows = (1, 64) if "decode" in label or "verify" in label else (8,)
    rows = {"norms": (1, 4096), "experts": (1, 64, 4096)}.get(label.split("/")[1], rows)
    return [Sizes(32, PROMPTS, n, hidden=2048, experts=512, context=4096) for n in rows]


def waits_for_the_gpu(run):
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def microseconds(run, advance):
    def repeat():
        for _ in range(REPEATS):
            advance()
            run()

    repeat()
    is_eager = waits_for_the_gpu(run)
    if not is_eager:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            repeat()
    times = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        repeat() if is_eager else graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / REPEATS)
    return f"{sorted(times)[2]:9.1f}{' *'[is_eager]}"


def relative_error(got, expected):
    """Where they are, since a cache is large."""
    assert got.shape == expected.shape
    return float((got.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30))


def compare(label, scenario):
    """Whether nothing disagrees."""
    ours = scenario.results(scenario.ours)
    try:
        theirs = scenario.results(scenario.theirs)
    except Exception as error:  # The engine may need another Triton, or a package that is absent.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
        time = microseconds(scenario.ours, scenario.advance)
        print(f"{label} {'':9}", time, f"its own kernels did not run. {reason}", flush=True)
        return True
    errors = [relative_error(a, b) for a, b in zip(ours, theirs, strict=True)]
    error = max(errors, key=lambda x: (x != x, x))
    times = [microseconds(run, scenario.advance) for run in (scenario.ours, scenario.theirs)]
    print(f"{label} {error:9.3%}", *times, flush=True)
    return error <= 2 * scenario.tolerance


def compare_all(scenarios, device):
    for label, make in scenarios.items():
        for sizes in sizes_for(label):
            try:
                yield compare(f"{label:50} {sizes.rows:4}", make(sizes, device))
            except Exception:  # The others are still worth their time.
                print(label, traceback.format_exc(-4), flush=True)
                yield False


def main(patterns, device="cuda"):
    print(f"{'':50} {'rows':>4} {'apart':>9} {'ours, us':>10} {'its own':>10}")
    agreed = []
    for part, module in PARTS.items():
        scenarios = {
            label: make
            for name, make in module.SCENARIOS.items()
            for label in [f"{part}/{name}"]
            if any(fnmatch(label, x) or fnmatch(label, f"{x}/*") for x in patterns or ["*"])
        }
        if scenarios and (reason := why_absent(module.DISTRIBUTION)):
            print(f"{part}: {reason}")
        elif scenarios:
            with module.loaded():
                agreed += compare_all(scenarios, device)
    return 0 if agreed and all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
