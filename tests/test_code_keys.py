"""A validation record holds through a clean-up, and through nothing else."""

import subprocess

import pytest

code_keys = pytest.importorskip("code_keys", reason="the tools are not in a GPU bundle")
families = pytest.importorskip("families")
validate = pytest.importorskip("validate")

SOURCES = {
    "one/a_sm80.cu": """
        namespace {
        __constant__ float table[2] = {1, 2};
        template <int kAdd>
        __global__ void __launch_bounds__(128) scale(float* x) {
          x[threadIdx.x] = x[threadIdx.x] / table[blockIdx.x] + kAdd;
        }
        }
        void first(float* x) { scale<3><<<2, 64>>>(x); }
        void second(float* x) { scale<4><<<2, 32>>>(x); }
    """,
    "one/a_cpu.cpp": "int on_cpu() { return 5; }",
    "two/b.cpp": "void first(float*); void layer(float* x) { first(x + 6); }",
    "three/c.cpp": "int on_cpu(); int alone() { return on_cpu() + 7; }",
    "core/d.cpp": 'const char* message() { return "refused"; }',
}


@pytest.fixture(scope="module")
def keys_of(tmp_path_factory):
    built = {}

    def compile_once(name, text, flags):
        key = name, text, flags if name.endswith(".cu") else ()
        if key not in built:
            source = tmp_path_factory.mktemp("keys") / name.replace("/", "_")
            source.write_text(text)
            built[key] = source.with_suffix(".o")
            sections = ["-O3", "-ffunction-sections", "-fdata-sections"]
            compiler = ["g++", *sections]
            if name.endswith(".cu"):
                compiler = ["nvcc", "-arch=sm_90", f"-Xcompiler={','.join(sections)}", *flags]
            subprocess.run([*compiler, "-c", source, "-o", built[key]], check=True)
        return built[key]

    def keys(edits, flags=()):
        files = SOURCES
        for old, new in edits.items():
            files = {name.replace(old, new): text.replace(old, new) for name, text in files.items()}
        objects = {name: compile_once(name, text, flags) for name, text in files.items()}
        return {family: x["9"] for family, x in code_keys.compiled_keys(objects).items()}

    return keys


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("edits", "flags", "changed"),
    [
        ({"scale": "/* why */ divide", "first": "run", "table": "t", "a_sm80": "sm80/k"}, (), ""),
        ({"return 5": "return 8"}, (), ""),
        ({"+ 7": "+ 8"}, (), "three/host"),
        ({"refused": "denied"}, (), "one/host three/host two/host"),
        ({"2, 32": "2, 16"}, (), "one/host"),
        ({"<4>": "<5>"}, (), "one/device one/host"),
        ({"<3>": "<T>", "<4>": "<3>", "<T>": "<4>"}, (), "one/host two/device two/host"),
        ({"{1, 2}": "{1, 3}"}, (), "one/device one/host two/device two/host"),
        ({"(128)": "(256)"}, (), "one/device one/host two/device two/host"),
        ({}, ("--use_fast_math",), "one/device one/host two/device two/host"),
    ],
)
def test_an_edit_changes_the_keys_of_what_it_reaches(edits, flags, changed, keys_of):
    old, new = keys_of({}), keys_of(edits, flags)
    found = [f"{name}/{x}" for name in old for x in old[name] if old[name][x] != new[name][x]]
    assert found == changed.split()


@pytest.mark.parametrize(
    ("text", "same"),
    [
        (b'def f(x):\n    """Doubles."""\n    return (\n2 * x)  # why', True),
        (b"def f(x):\n    return 3 * x", False),
        (b"def f(x):\n    return 2.0 * x", False),
        (b"def f(x=None):\n    return 2 * x", False),
    ],
)
def test_python_counts_without_its_comments_and_docstrings(text, same):
    original = code_keys.front_end_key([b"def f(x):\n    return 2 * x"])
    assert (code_keys.front_end_key([text]) == original) == same


@pytest.mark.parametrize(
    ("changed", "status", "steps"),
    [
        ({}, "current (tests, bench)", ["tests", "bench"]),
        ({"host": "new"}, "same kernels, but its host code changed since its tests ran", ["bench"]),
        (
            {"front_end": "new"},
            "same kernels, but its Python changed since its tests ran",
            ["bench"],
        ),
        ({"device": "new"}, "its kernels changed since it ran", []),
    ],
)
def test_timings_last_as_long_as_the_kernels(changed, status, steps):
    keys = dict.fromkeys(("device", "host", "front_end"), "old")
    entry = {
        "keys": keys,
        "steps": {"tests": True, "bench": True},
        "tests": {},
        "timings": {"a": 1},
    }
    assert families.status(entry, keys | changed) == status
    kept = validate.still_valid(entry, keys | changed)
    assert (list(kept["steps"]), bool(kept["timings"])) == (steps, bool(steps))


def test_a_family_answers_for_its_own_tests_and_names_unfinished_steps():
    def status(passed, failed, step="tests"):
        keys = dict.fromkeys(("device", "host", "front_end"), "old")
        counts = {step: {"passed": passed, "failed": failed, "skipped": 0}}
        return families.status({"keys": keys, "steps": {step: False}, "tests": counts}, keys)

    assert status(5, 0) == status(5, 1) == status(5, 0, "racecheck") == "FAILED when it ran"
    assert "did not finish: racecheck" in status(0, 0, "racecheck")
