"""Runs each plug-in and its engine's own Triton kernels on the same tensors, for results and time.

    cd tests && MERGANSER_ENGINES=<folder> python -m engines.compare [pattern ...]

Times are of replays of a CUDA graph, or where marked with *, of calls that cannot be captured.
"""

import sys
from fnmatch import fnmatch

import torch

from cases.record import relative_error
from engines import in_sglang, in_tokenspeed, in_vllm
from engines.loading import why_absent
from engines.scenario import Sizes

TOLERANCE = 0.02
REPEATS = 20
PROMPTS = (1300, 547, 2048, 963, 271, 3063)


def sizes_for(name):
    decodes = "decode" in name or "verify" in name
    return [Sizes(32, PROMPTS, rows) for rows in ((1, 64) if decodes else (8,))]


def waits_for_the_gpu(run):
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def microseconds(run):
    def repeat():
        for _ in range(REPEATS):
            run()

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


def compare(label, scenario):
    """Whether nothing disagrees."""
    ours = scenario.results(scenario.ours)
    try:
        theirs = scenario.results(scenario.theirs)
    except Exception as error:  # The engine may need another Triton, or a package that is absent.
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"
        print(f"{label} its own kernels did not run. {reason}", flush=True)
        return True
    error = max(map(relative_error, ours, theirs), key=lambda x: (x != x, x))
    times = [microseconds(run) for run in (scenario.ours, scenario.theirs)]
    print(f"{label} {error:9.3%}", *times, flush=True)
    return error <= TOLERANCE


def main(patterns):
    print(f"{'':50} {'rows':>4} {'apart':>9} {'ours, us':>10} {'its own':>10}")
    agreed = []
    for engine in (in_vllm, in_sglang, in_tokenspeed):
        if reason := why_absent(engine.DISTRIBUTION):
            print(f"{engine.DISTRIBUTION}: {reason}")
            continue
        with engine.loaded():
            for name, make in engine.SCENARIOS.items():
                label = f"{engine.DISTRIBUTION}/{name}"
                if any(fnmatch(label, pattern) for pattern in patterns or ["*"]):
                    for sizes in sizes_for(name):
                        scenario = make(sizes, "cuda")
                        agreed.append(compare(f"{label:50} {sizes.rows:4}", scenario))
    return 0 if agreed and all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
