"""A wheel's provenance, and the check of one release against the last."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import distribution

import pytest
import torch

import merganser
from merganser import _native, _provenance

provenance = pytest.importorskip("provenance", reason="the tools are not in a GPU bundle")
release_check = pytest.importorskip("release_check")


def pack(folder, *edits):
    """A wheel of the installed package. An edit is a file, a text in it and its replacement."""
    prefix, info = merganser.install_prefix(), f"merganser-{merganser.__version__}.dist-info"
    files = {
        f"merganser/{path.relative_to(prefix)}": path.read_bytes()
        for path in prefix.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }
    for name, old, new in edits:
        assert old.encode() in files[f"merganser/{name}"]
        files[f"merganser/{name}"] = files[f"merganser/{name}"].replace(old.encode(), new.encode())
    build = _native.build()
    draft = {
        "version": build["version"],
        "processor": "any",
        "architectures": [arch for arch in build["architectures"].split(",") if arch],
        "toolchain": {"compiler": build["compiler"], "nvcc": build["cuda"]},
    }
    files |= {
        provenance.NAME: json.dumps(draft),
        f"{info}/METADATA": distribution("merganser").read_text("METADATA"),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    folder.mkdir(exist_ok=True)
    wheel = folder / f"merganser-{merganser.__version__}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    provenance.stamp_wheel(wheel)
    return wheel


@pytest.fixture(autouse=True)
def no_build_packages(monkeypatch):
    monkeypatch.setattr(provenance, "_BUILD_PACKAGES", ())


def _edit_record(change):
    def edit(prefix):
        path = prefix / "PROVENANCE.json"
        path.write_text(change(path.read_text()))

    return edit


@pytest.fixture
def unpacked(tmp_path):
    shutil.unpack_archive(pack(tmp_path), tmp_path, "zip")
    return tmp_path / "merganser"


@pytest.mark.parametrize(
    ("damage", "status", "message"),
    [
        (lambda prefix: (prefix / "__pycache__").mkdir(), 0, "Verified "),
        (lambda prefix: (prefix / "lib/libmerganser.so").write_text(""), 1, ".so has changed"),
        (lambda prefix: (prefix / "cli.py").unlink(), 1, "cli.py is missing"),
        (lambda prefix: (prefix / "ops/x.py").touch(), 1, "ops/x.py is not from the wheel"),
        (_edit_record(lambda x: x.replace('"compiler": "', '"compiler": "x')), 1, "library has"),
    ],
)
def test_verify(damage, status, message, unpacked, capsys):
    damage(unpacked)
    assert _provenance.verify(unpacked) == status
    assert message in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda prefix: (prefix / "PROVENANCE.json").unlink(), "is missing"),
        (_edit_record(lambda x: x[:99]), "is damaged"),
        (_edit_record(lambda x: x.replace('"payload"', '"p"')), "it has no 'payload'"),
        (_edit_record(lambda x: x.replace(": 1", ": 2", 1)), "expected format 1, got 2"),
    ],
)
def test_verify_names_a_damaged_record(damage, message, unpacked):
    damage(unpacked)
    with pytest.raises(ValueError, match=message):
        _provenance.verify(unpacked)


def test_the_commit_travels_in_an_sdist_and_is_never_that_of_an_outer_repository(
    tmp_path, monkeypatch
):
    def git(*arguments):
        command = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    git("commit", "--allow-empty", "-m", "First")
    clean = {"commit": git("rev-parse", "HEAD"), "modified": False}
    assert provenance.revision(tmp_path) == clean
    (source := tmp_path / "merganser-1").mkdir()
    assert provenance.revision(source)["commit"] is None

    with tarfile.open(tmp_path / "sdist.tar.gz", "w:gz") as archive:
        archive.add(source, source.name)
    monkeypatch.setattr(provenance.families, "ROOT", tmp_path)
    provenance.stamp_sdist(tmp_path / "sdist.tar.gz")
    subprocess.run(["tar", "-xf", "sdist.tar.gz"], cwd=tmp_path, check=True)
    assert provenance.revision(source) == clean | {"modified": True}  # by the sdist itself


@pytest.mark.parametrize(
    ("statuses", "stale"),
    [
        (["current (tests, bench)"], False),
        (["current (tests)", "its kernels changed since it ran"], False),
        ([], True),
        (["its kernels changed since it ran"], True),
        (["same kernels, but its Python changed since its tests ran"], True),
        (["current (bench)"], True),
        (["current (tests; did not finish: racecheck)"], True),
        (["current (tests)", "FAILED when it ran"], True),
    ],
)
def test_a_release_needs_a_current_record(statuses, stale):
    record = {"validation": {"status": {"delta": dict(enumerate(statuses))}}}
    assert bool(list(release_check.validation_faults(record))) == stale


@pytest.mark.parametrize(
    ("after", "exact", "fault"),
    [
        ([1, torch.nan], None, None),
        ([1.001, torch.nan], None, "out differs by 1.00e-03"),
        ([1.001, torch.nan], [1, torch.nan], None),
        ([1.1, torch.nan], [1, torch.nan], "out differs by 1.00e-01"),
        ([1.1, torch.nan], [1.1, torch.nan], None),
        ([1.0, 0.0], [1, torch.nan], "out differs by nan"),
        ([1.0, 0.0], [1, 0], None),
        ([1.0], [1, torch.nan], "out was torch.float32 [2], and is torch.float32 [1]"),
        ("NotImplementedError: no", None, "NotImplementedError: no"),
    ],
)
def test_only_an_operator_named_as_changed_may_round_anew_or_be_mended(after, exact, fault):
    changed = {} if exact is None else {("op", "sample"): {"out": torch.tensor(exact)}}
    key = "op", "sample", "cpu", 0.01
    old = {key: {"out": torch.tensor([1, torch.nan])}}
    new = {key: after if isinstance(after, str) else {"out": torch.tensor(after)}}
    faults = list(release_check.result_faults(old, new, changed))
    assert faults == ([f"op/sample on cpu: {fault}"] if fault else [])


def test_the_check_fails_on_planted_differences(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(provenance.families, "records", list)
    monkeypatch.setattr(release_check, "_SHOWN", 1000)
    previous = pack(tmp_path / "previous")
    wheel = pack(
        tmp_path / "new",
        (
            "ops/softmax.py",
            "implementation=implementation)[0]",
            "implementation=implementation)[0] * 1.01",
        ),
        ("ops/paged.py", "        cache=cache,\n", "        cache=cache.clone(),\n"),
        (
            "compat/tokenspeed_cutedsl_kda.py",
            "heads: int, cu_seqlens_cpu: Any = None",
            "heads, cu_seqlens_cpu",
        ),
        ("include/merganser/rotary.h", "bool inverse = false", "bool inverse = true"),
    )
    operators = ["--operators", "softmax", "append_to_latent_cache", "attention"]
    monkeypatch.setattr(sys, "argv", ["release_check", str(previous), str(wheel), *operators])
    assert release_check.main() == 1

    text = capsys.readouterr().out
    for expected in (
        "FAILED: the validation record is current\n    attention never ran",
        "ok: merganser info --verify",
        "FAILED: the public API only grew",
        "gone or changed: rotary.h: bool RotaryEmbeddingArgs::inverse = false",
        "cutedsl_kda_workspace_size: cu_seqlens_cpu must now be given",
        "FAILED: outputs, states and gradients are the same",
        "on cpu: output 0 differs by",
        "on cpu: gradient of x differs by",
        "on cpu: cache afterwards differs by",
    ):
        assert expected in text
    assert text.count("gone or changed") == 2
    assert "attention/" not in text
