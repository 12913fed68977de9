"""Runs a bundle (`make gpu-bundle`) on this machine's GPU, and writes a validation record."""

import argparse
import datetime
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

BUNDLE = Path(__file__).parent
SANITIZERS = ("racecheck", "memcheck", "synccheck", "initcheck")
RACECHECK_SHARDS = {"delta": 8, "gemm": 3, "attention": 2}
TESTS_FAILED = 1  # pytest's exit status when it has run every test
DEFAULT_STEPS = ("tests", *SANITIZERS, "bench", "sweep")
# These time all families together, and the record keeps the whole report of one that passes.
OF_ALL_FAMILIES = ("jax", "models")
STEPS = (*DEFAULT_STEPS, "profile", *OF_ALL_FAMILIES)
JAX_CASES = "jax"
# The weights of real layers, as outputs x inputs.
LAYERS = {
    "Llama 3 8B": ("6144x4096", "4096x4096", "28672x4096", "4096x14336"),
    "Llama 3 70B": ("10240x8192", "8192x28672"),
    "Qwen2.5 7B": ("4608x3584", "37888x3584", "3584x18944"),
    "Qwen3 32B": ("5120x8192", "5120x25600"),
    "DeepSeek-V3": ("1536x7168", "24576x1536", "7168x16384", "4096x7168", "7168x2048"),
}
TOKENS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384)
# Each layer takes every third count of tokens forward, and one of the larger counts backward.
LAYER_CASES = [
    f"{product}/{tokens}x{weight}"
    for i, weight in enumerate(weight for weights in LAYERS.values() for weight in weights)
    for product, counts in (
        ("gemm", TOKENS[i % 3 :: 3]),
        ("gemm_dx", (TOKENS[5 + i % 7],)),
        ("gemm_dw", (TOKENS[5 + (i + 3) % 7],)),
    )
    for tokens in counts
]
# What the bench step runs besides each family's standard cases, by its name in the record.
MORE_BENCH_RUNS = {
    "delta": {"sm80": ["kda_fwd/T8192_H96", "kda_fwd/T8192_H12", "--implementation=sm80"]},
    "rowwise": {
        "few_rows": [
            f"{name}_fwd/{shape}"
            for name in ("rms_norm", "softmax", "cross_entropy")
            for shape in ("1x131072", "16x131072", "64x131072")
        ]
    },
    "attention": {
        "sm80": [
            *(f"attention_{way}/causal_D128" for way in ("fwd", "train")),
            "paged_decode/B64_ctx4096",
            "--implementation=sm80",
            "--no-peers",
        ]
    },
    "gemm": {
        "layers": [*LAYER_CASES, "--rounds=15"],
        **{
            variant: ["gemm/4096x4096x4096", "gemm/16x7168x7168", f"--implementation={variant}"]
            for variant in ("sm80", "sm120")
        },
    },
}
# The peers of the others take minutes to tune, or are far behind.
ALWAYS_WITH_PEERS = ("gemm", "moe", "attention")
# Powers of two, the lengths just past them, where row groups grow, and those halfway.
SWEEP_LENGTHS = [
    *(
        length
        for n in (2**i for i in range(8, 18))
        for length in (n, n + 1, n * 9 // 8, n * 3 // 2, n * 3 // 2 + 1)
    ),
    2**18 - 1,
    2**18,
]
SWEEP_CASES = [
    f"{name}/{2**27 // length}x{length}"
    for name in (
        *(
            f"{op}_{way}"
            for op in ("rms_norm", "layer_norm", "softmax", "cross_entropy")
            for way in ("fwd", "bwd")
        ),
        "cross_entropy_train",
    )
    for length in SWEEP_LENGTHS
]

DESCRIBE_HOST = """
import json, statistics, time, timeit, torch, importlib.metadata as m
host = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"}
host["generation"] = str(torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0)
host["packages"] = {p: m.version(p) for p in ("merganser", "torch", "jax", "apache-tvm-ffi")}
device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.zeros(1, 8192, 32, 128, dtype=torch.bfloat16, device=device)
x.sum().item()
start = time.perf_counter()
import merganser.torch
imported = time.perf_counter()
merganser.torch.kda(x, x, x, x, x[..., 0])[0][0, 0, 0, 0].item()
host["import_seconds"] = round(imported - start, 3)
host["first_call_seconds"] = round(time.perf_counter() - imported, 3)
x = torch.ones(16 if device == "cuda" else 0, 4096, dtype=torch.bfloat16, device=device)
weight, functional = x.new_ones(4096), torch.nn.functional
calls = {
    "merganser": lambda: merganser.torch.rms_norm(x, weight),
    "torch": lambda: functional.rms_norm(x, (4096,), weight, 1e-6),
}
rounds = [{name: timeit.timeit(f, number=500) for name, f in calls.items()} for _ in range(21)]
host["rms_norm_host_microseconds"] = {
    name: round(statistics.median(each[name] for each in rounds) / 500 * 1e6, 1) for name in calls
}
x, weight, layer_norm = torch.ones(0, 4096), torch.ones(4096), merganser.torch.layer_norm
trained, operator = torch.ones(4096, requires_grad=True), torch.ops.merganser.layer_norm.default
given = dict(x=x, weight=weight, bias=weight, eps=1e-6, weight_offset=0.0, gate_activation="silu")
values = [(given | {"batch_invariant": False}).get(a.name) for a in operator._schema.arguments]
calls = {
    "eager": lambda: layer_norm(x, weight, weight),
    "compiled": lambda: operator(*values),
    "training": lambda: layer_norm(x, trained, weight),
    "torch": lambda: functional.layer_norm(x, (4096,), weight, weight),
    "torch_training": lambda: functional.layer_norm(x, (4096,), trained, weight),
}
timers = {name: timeit.Timer(f, timer=time.process_time) for name, f in calls.items()}
rounds = [{name: timer.timeit(200) for name, timer in timers.items()} for _ in range(50)]
host["layer_norm_host_microseconds"] = {
    name: round(min(each[name] for each in rounds) / 200 * 1e6, 1) for name in calls
}
print(json.dumps(host))
"""
LIST_CASES = """
import json, sys
from merganser.bench.command import standard_cases_of
print(json.dumps({folder: standard_cases_of(folder) for folder in sys.argv[1:]}))
"""


class Runner:
    def __init__(self, options: argparse.Namespace, site: Path) -> None:
        self.options = options
        self.reports: Path = options.out / "reports"
        shutil.rmtree(self.reports, ignore_errors=True)
        self.reports.mkdir()
        self.environment = os.environ | {"PYTHONPATH": str(site), "PYTHONUNBUFFERED": "1"}
        [wheel] = BUNDLE.glob("wheels/merganser-*.whl")
        provenance = json.loads(zipfile.Path(wheel, "merganser/PROVENANCE.json").read_text())
        self.keys: dict[str, dict[str, dict[str, str]]] = provenance["validation"]["keys"]
        self.families = options.families or sorted(self.keys)
        self.logs: dict[str, str] = {}
        self.verdicts: list[tuple[str, str, bool]] = []  # family, step, and whether a run passed

    def run(self, step: str, *command: str | Path, **variables: str) -> int:
        start = time.monotonic()
        # With a pipe, a child that outlives the timeout would hold up the whole record.
        with tempfile.TemporaryFile("w+") as output:
            status = subprocess.call(
                ["timeout", "--kill-after=5", str(self.options.timeout), *command],
                cwd=BUNDLE,
                env=self.environment | variables,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            output.seek(0)
            text = self.logs[step] = output.read()
        with (self.options.out / "log.txt").open("a") as log:
            log.write(f"==== {step}\n{text}\n")
        tail = "\n".join(text.splitlines()[-(45 if status or step.endswith("default") else 2) :])
        print(f"{step}: exit {status} after {time.monotonic() - start:.0f} s\n{tail}", flush=True)
        return status

    def pytest(self, name: str, families: Sequence[str]) -> list[str]:
        report = f"--junitxml={self.reports / name}.xml"
        common = ["-q", "--tb=short", "-p", "no:cacheprovider", "-o", "junit_family=legacy", report]
        common += [f"--family={family}" for family in families]
        return [sys.executable, "-m", "pytest", *common, "-k", self.options.keyword]

    def tests(self) -> None:
        """The families run together, and each is judged by its own tests and the general ones."""
        workers = ["-n", str(os.cpu_count()), "--dist=worksteal"]
        marks = ["-m", "gpu and not sanitize or installed"]
        status = self.run("tests", *self.pytest("tests", self.families), *workers, *marks)
        for family in self.families:
            counts, _ = self.results("tests", family)
            self.judge(family, "tests", status in (0, TESTS_FAILED) and not counts["failed"])

    def sanitize(self, tool: str, family: str, shard: int, shards: int) -> None:
        """A sanitizer tells its findings only by its exit status, so each family has its own."""
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--print-limit=5"]
        if tool != "initcheck":  # It must see every kernel that writes.
            sanitizer.append("--kernel-name=kns=merganser")
        name = f"{tool}-{family}-{shard}"
        files = [
            x for x in sorted(BUNDLE.glob("tests/test_*.py")) if "mark.sanitize" in x.read_text()
        ]
        tests = [
            *self.pytest(name, [family]),
            "-m",
            "sanitize and gpu",
            f"--shard={shard}/{shards}",
        ]
        # Without PyTorch's cache, each tensor is its own allocation.
        status = self.run(name, *sanitizer, *tests, *files, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
        self.judge(family, tool, status == 0)

    def check(self) -> None:
        """The checks share the GPU. Racecheck is the slowest, so it starts first, and in shards."""
        jobs: list[Callable[[], None]] = [self.tests] if "tests" in self.options.steps else []
        for tool in (tool for tool in SANITIZERS if tool in self.options.steps):
            for family in self.families:
                shards = RACECHECK_SHARDS.get(family, 1) if tool == "racecheck" else 1
                jobs += [partial(self.sanitize, tool, family, i, shards) for i in range(shards)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda job: job(), jobs))

    def judge(self, family: str, step: str, passed: bool) -> None:
        self.verdicts.append((family, step, passed))

    def bench_runs(self) -> list[tuple[str, ...]]:
        """For each, the family, the name in the record, and the arguments."""
        command = [sys.executable, "-c", LIST_CASES, *self.families]
        listed = subprocess.check_output(command, cwd=BUNDLE, env=self.environment, text=True)
        return [
            (family, run, *arguments)
            for family, cases in json.loads(listed.splitlines()[-1]).items()
            for run, arguments in {"default": cases, **MORE_BENCH_RUNS.get(family, {})}.items()
            if arguments  # With none it would time every case.
        ]

    def bench(self, step: str, family: str, run: str, *options: str) -> None:
        name = f"{family}-{run}"
        peers = [] if self.options.peers or family in ALWAYS_WITH_PEERS else ["--no-peers"]
        report = ["--json", str(self.reports / f"{name}.json")]
        bench = [sys.executable, "-m", "merganser", "bench", *options, *peers, *report]
        self.judge(family, step, self.run(name, *bench, COLUMNS="120") == 0)

    def against_xla(self) -> bool:
        report = ["--json", str(self.options.out / "jax.json")]
        bench = [sys.executable, "-m", "merganser", "bench", JAX_CASES, *report]
        return self.run("jax-default", *bench, COLUMNS="120") == 0

    def models(self) -> bool:
        report = ["--json", str(self.options.out / "models.json")]
        return self.run("models-default", sys.executable, "end_to_end.py", *report) == 0

    def profile(self) -> bool:
        ncu = [
            "ncu",
            "--clock-control=none",
            "--set=full",
            "--kernel-name-base=mangled",
            "--kernel-name=regex:merganser",
            "-c",
            "4",
            "-f",
        ]
        bench = [sys.executable, "-m", "merganser", "bench", "--no-peers", "--rounds=1"]
        case = (self.options.cases or ["kda_fwd/T8192_H96"])[0]
        return self.run("profile", *ncu, "-o", self.options.out / "profile", *bench, case) == 0

    def results(self, step: str, family: str) -> tuple[dict[str, int], dict[str, Any]]:
        """A family's test counts in one step, and the figures that its tests reported."""
        counts = Counter({"passed": 0, "failed": 0, "skipped": 0})
        figures: dict[str, Any] = {}
        reports = self.reports.glob("tests.xml" if step == "tests" else f"{step}-{family}-*.xml")
        for case in (case for x in reports for case in ElementTree.parse(x).iter("testcase")):
            properties = {p.attrib["name"]: p.attrib["value"] for p in case.iter("property")}
            if properties.pop("family", "general") not in (family, "general"):
                continue
            tags = {child.tag for child in case}
            counts[
                "failed"
                if tags & {"failure", "error"}
                else "skipped"
                if "skipped" in tags
                else "passed"
            ] += 1
            figures |= {name: json.loads(value) for name, value in properties.items()}
        return dict(counts), dict(sorted(figures.items()))

    def timings(self, family: str, run: str) -> dict[str, Any]:
        report = self.reports / f"{family}-{run}.json"
        return dict(json.loads(report.read_text())["cases"]) if report.exists() else {}


def still_valid(entry: dict[str, Any] | None, keys: dict[str, str]) -> dict[str, Any]:
    """What a family's earlier record says of a build with these keys."""
    if entry is None or entry["keys"].get("device") != keys.get("device"):
        return {"keys": keys, "steps": {}, "tests": {}, "figures": {}, "timings": {}}
    if entry["keys"] != keys:
        for part in ("steps", "tests"):
            entry[part].pop("tests", None)
    return entry | {"keys": keys}


def update_record(runner: Runner, reports: list[str]) -> None:
    host = json.loads(runner.logs["host"].splitlines()[-1])
    name = re.sub(r"\W+", "-", host["card"]).lower() + ".json"
    earlier = BUNDLE / "validation" / name
    record = json.loads(earlier.read_text()) if earlier.exists() else {"format": 1, "families": {}}
    record |= host | {"date": datetime.date.today().isoformat()}
    for step in reports:
        record[step] = json.loads((runner.options.out / f"{step}.json").read_text())
    for family in runner.families:
        passed: dict[str, bool] = {}
        for of, step, ok in runner.verdicts:
            if of == family:
                passed[step] = passed.get(step, True) and ok
        if not passed:
            continue
        keys = runner.keys[family].get(host["generation"], {})
        entry = record["families"][family] = still_valid(record["families"].get(family), keys)
        entry["steps"] |= dict(sorted(passed.items()))
        for step in passed.keys() - {"bench", "sweep"}:
            entry["tests"][step], figures = runner.results(step, family)
            entry["figures"] |= figures
        if "bench" in passed:
            runs = ("default", *MORE_BENCH_RUNS.get(family, {}))
            entry["timings"] = {run: runner.timings(family, run) for run in runs}
        for case, result in runner.timings(family, "sweep").items():
            share = result["floor_microseconds"] / result["contenders"]["merganser"]["microseconds"]
            lengths = entry.setdefault("sweep", {}).setdefault(case.partition("/")[0], {})
            lengths[case.rpartition("x")[2]] = round(share, 3)
    (runner.options.out / name).write_text(json.dumps(record, indent=1) + "\n")
    print(f"Copy {runner.options.out / name} to validation/, and run: make figures")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=DEFAULT_STEPS)
    parser.add_argument("--families", nargs="+", help="test and record only these folders of src")
    parser.add_argument("--keyword", default="", help="pytest's -k; a partial run writes no record")
    parser.add_argument("--cases", nargs="+", default=[], help="for bench and profile; likewise")
    parser.add_argument("--peers", action="store_true", help="time the installed peers too")
    parser.add_argument("--timeout", type=int, default=600, help="seconds for each step")
    parser.add_argument("--out", type=lambda text: Path(text).resolve(), default=BUNDLE / "results")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        runner = Runner(options, Path(site))
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-index",
            "--no-deps",
            "--no-compile",
        ]
        if runner.run("install", *pip, "--target", site, *(BUNDLE / "wheels").glob("*.whl")):
            return 1

        runner.check()
        # Whatever is timed has the GPU alone.
        if "bench" in options.steps:
            chosen = [("chosen", "default", *options.cases)]
            for run in chosen if options.cases else runner.bench_runs():
                runner.bench("bench", *run)
        if "sweep" in options.steps and "rowwise" in runner.families:
            runner.bench("sweep", "rowwise", "sweep", *SWEEP_CASES, "--rounds=7")
        further = {"profile": runner.profile, "jax": runner.against_xla, "models": runner.models}
        others = {step: run() for step, run in further.items() if step in options.steps}
        reports = [step for step in OF_ALL_FAMILIES if others.get(step)]
        whole = (runner.verdicts or reports) and not options.keyword and not options.cases
        if whole and runner.run("host", sys.executable, "-c", DESCRIBE_HOST) == 0:
            update_record(runner, reports)
    return int(not (all(others.values()) and all(ok for *_, ok in runner.verdicts)))


if __name__ == "__main__":
    sys.exit(main())
