"""Autotuning, tuning files and `merganser tune`. tests/cpp has the contest and the lookup."""

import json
import os
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import torch

import merganser
import merganser.jax as mj
import merganser.torch as mg
from cases import RECORDS, layers, moe
from cases.record import assert_close, moved
from harness import Call, variants
from merganser import Tuning, _native, autotune, cli
from merganser.tuning import Entry
from merganser.tuning._autotune import contests

SOFTMAX = Entry("CPU", "softmax", "x=float32[4,8] out=float32[4,8]", {"implementation": "cpu"})
# No CPU call can follow it, so the library says when one meets it.
MISFIT = replace(SOFTMAX, choice={"implementation": "sm80"})
GEMM = Entry("CPU", "gemm", "any", {"implementation": "cpu"}, 1.5, 2.25)
SHIPPED = Path(__file__).parents[1] / "src" / "core" / "shipped_tuning.json"


def operators(tuning):
    return sorted(entry.operator for entry in tuning)


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)


def document(*entries, **changes):
    listed = [{k: v for k, v in vars(entry).items() if v is not None} for entry in entries]
    return json.dumps({"format": "merganser-tuning", "version": 1, "entries": listed} | changes)


def test_finds_backward_calls_and_puts_everything_back(device):
    layer = torch.nn.Linear(64, 32, bias=False).to(device, torch.bfloat16)
    layer.weight.grad = old_gradient = torch.ones_like(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    norm = torch.nn.BatchNorm1d(32).to(device)
    x = normal(16, 64, device=device).requires_grad_()
    pool = normal(2, 16, 3, 64, device=device)
    taps = normal(64, 4, device=device)

    def step(x, *, pool):
        optimizer.zero_grad()
        mg.causal_conv1d_decode(x.detach()[:, None], taps, None, pool[1])
        mg.softmax(norm(torch.dropout(mg.linear(x, layer.weight), 0.5, True).float()))[
            0, 0
        ].backward()
        optimizer.step()

    watched = [x, pool, layer.weight, old_gradient, *norm.buffers()]
    before = [each.clone() for each in watched]
    random_state = torch.get_rng_state()
    found = autotune(step, x, pool=pool)
    assert operators(found) == [
        "causal_conv1d_decode",
        "gemm_backward",
        "linear",
        "softmax",
        "softmax_backward",
    ]
    assert all(map(torch.equal, watched, before))
    assert x.grad is None
    assert layer.weight.grad is old_gradient
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_new_optimiser_sparse_gradients_and_generators_are_put_back():
    table, dense = torch.nn.Embedding(4, 8, sparse=True), torch.nn.Parameter(torch.ones(4, 8))
    optimizer, generator = torch.optim.Adam([dense]), torch.Generator().manual_seed(1)
    table(torch.arange(4)).sum().backward()
    before = generator.get_state()

    def step():
        noise = torch.rand(4, 8, generator=generator) + torch.rand(8, generator=generator)
        (mg.softmax(table(torch.arange(4)) + dense) * noise).sum().backward()
        optimizer.step()
        dense.data.add_(1)

    autotune(step)
    assert (dense == 1).all()
    assert (table.weight.grad.to_dense() == 1).all()
    assert not optimizer.state
    assert torch.equal(generator.get_state(), before)


def test_entries_are_checked_and_overlap_whatever_the_order_of_their_terms():
    turned = replace(MISFIT, shape=" ".join(MISFIT.shape.split()[::-1]))
    assert list(Tuning([SOFTMAX]) | Tuning([turned])) == [turned]
    with pytest.raises(TypeError, match=r"use Tuning\.load"):
        Tuning("tuning.json")
    with pytest.raises(TypeError, match="choice: expected strings"):
        Tuning([replace(SOFTMAX, choice={"tiling": None})])


def test_ends_cleanly_when_the_function_fails():
    x = torch.ones(4, 8)
    with pytest.raises(ValueError, match="autotune is already running"):
        autotune(lambda: (x.zero_(), autotune(mg.softmax, x)))
    assert x.all()
    assert list(autotune(mg.softmax, x)) == [replace(SOFTMAX, choice={})]


def test_sees_into_a_compiled_function():
    x = torch.ones(4, 8)
    compiled = torch.compile(lambda x: mg.softmax(x.add_(1)), fullgraph=True)
    assert operators(autotune(compiled, x)) == ["softmax"]
    assert (x == 1).all()


def test_warns_when_it_finds_nothing():
    with pytest.warns(UserWarning, match="found no Merganser call"):
        assert not autotune(mg.softmax, torch.ones(4, 8), implementation="cpu")


def test_jax_keeps_donated_arrays_and_shares_classes_with_pytorch(device):
    x, weight = (
        jax.device_put(jnp.ones(shape, jnp.bfloat16), jax.devices(device)[0])
        for shape in ((250, 64), (32, 64))
    )

    def loss(x, weight):
        return mj.gemm(x, weight, transpose_b=True).astype(jnp.float32).sum()

    step = jax.jit(jax.value_and_grad(loss), donate_argnums=0)
    found = autotune(step, x, weight)
    assert operators(found) == ["gemm", "gemm_backward"]
    assert not x.is_deleted()
    (in_torch,) = autotune(mg.gemm, normal(256, 64, device=device), normal(32, 64, device=device).T)
    assert next(iter(found)).shape == in_torch.shape
    with found:
        assert step(x, weight)[0] == 250 * 64 * 32


def test_a_jitted_function_has_an_executable_for_each_tuning():
    traces = []
    function = jax.jit(lambda x: traces.append(x) or x)
    for tuning in (Tuning([GEMM]), Tuning([GEMM]), Tuning([SOFTMAX])):
        with tuning:
            function(1.0)
    assert len(traces) == 2


def test_the_shape_classes_of_version_1():
    """Files hold these, so they may not change."""
    a, b, bias = normal(3, 250, 72), normal(72, 80)[:, ::2], normal(41)[1:]
    found = autotune(mg.gemm, a, b, bias=bias, alpha=2.0, activation="relu")
    found |= autotune(mg.gemm, a[0], normal(17, 72), transpose_b=True)
    found |= autotune(mg.top_k, a[0], 33, sorted=False)
    assert [entry.shape for entry in found] == [
        "a=bfloat16[256,72] b=bfloat16[72,18]:transposed out=bfloat16[256,18]:unaligned",
        "a=bfloat16[3,256,72] b=bfloat16[72,40]:strided:unaligned bias=bfloat16[40]:unaligned "
        "activation=relu out=bfloat16[3,256,40]",
        "x=bfloat16[256,72] k=36 sorted=false values=bfloat16[256,36]:unaligned "
        "indices=int32[256,36]:unaligned",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)
def test_every_operator_runs_as_before_under_its_tuning(record, device, tmp_path):
    sample = record.samples[0]
    usable = [each.values[0] for each in variants(record) if bool(each.marks) == (device == "cuda")]
    call = Call(record, usable[-1], sample.make())
    call.values[[field.name for field in record.operator.fields].index("implementation")] = None
    names = record.operator.results(call.arguments)

    def results():
        return record.comparable(dict(zip(names, call.run(), strict=True)))

    untuned = results()
    found = contests(lambda: assert_close(results(), untuned, 0))
    assert operators(found) == [record.name]
    found.save(tmp_path / "found.json")
    with Tuning.load(tmp_path / "found.json"):
        assert_close(results(), untuned, record.tolerances(2 * sample.tolerance, names))


@pytest.mark.gpu
def test_an_entry_sets_the_variant_and_the_tiling():
    a, b = normal(64, 8192, device="cuda"), normal(8192, 128, device="cuda")
    (entry,) = autotune(mg.gemm, a, b, out_dtype=torch.float32)
    assert 0 < entry.microseconds <= entry.untuned_microseconds
    choices = [{"implementation": "sm80", "tiling": "64x64"}]
    if torch.cuda.get_device_capability() == (9, 0):
        choices += [{"implementation": "sm90", "tiling": f"64x64:1x1x{k}"} for k in (2, 8)]
    results = []
    for choice in choices:
        with Tuning([replace(entry, choice=choice)]):
            results.append(mg.gemm(a, b, out_dtype=torch.float32))
        assert torch.equal(results[-1], mg.gemm(a, b, out_dtype=torch.float32, **choice))
    # Or the test could not tell one choice from another.
    assert not any(map(torch.equal, results, results[1:]))


LAYERS = {
    "linear": partial(layers.layer_inputs, (64,), 128, 8192),
    "gated_linear": partial(layers.layer_inputs, (64,), 128, 8192),
    "mlp": partial(layers.mlp_inputs, (64,), 4096, 128, 4096),
    "moe": partial(moe.moe_inputs, (2, 4), 8, 2048, 512),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_an_entry_sets_the_tilings_of_a_layer(name):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    layer = partial(getattr(mg, name), **moved(LAYERS[name](), "cuda"))
    (entry,) = autotune(layer)
    tiling = "64x64" if name == "moe" else "64x64:1x1x3"
    options = ("tiling", "down_tiling") if name in ("mlp", "moe") else ("tiling",)
    choice = {"implementation": "sm90"} | dict.fromkeys(options, tiling)
    with Tuning([replace(entry, choice=choice)]):
        tuned = layer()
    assert torch.equal(tuned, layer(**choice))
    assert not torch.equal(tuned, layer())  # Or the test could not tell.


@pytest.mark.gpu
def test_a_call_in_a_graph_is_not_tuned():
    x = normal(4, 8, device="cuda")

    def capture():
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            mg.softmax(x)

    with pytest.warns(RuntimeWarning, match="calls of softmax were not tuned"):
        assert not contests(capture)


def test_blocks_nest_and_reach_both_front_ends(capfd):
    def meets_misfit(call):
        call()
        return "runs untuned" in capfd.readouterr().err

    def in_torch():
        mg.softmax(torch.ones(4, 8))

    def in_jax():
        mj.softmax(jax.device_put(jnp.ones((4, 8)), jax.devices("cpu")[0])).block_until_ready()

    for call in (in_torch, in_jax):
        with Tuning([MISFIT]):
            with Tuning([SOFTMAX]):
                assert not meets_misfit(call)
            assert meets_misfit(call)
        assert not meets_misfit(call)


def test_merges_saves_and_loads(tmp_path):
    merged = Tuning([MISFIT, GEMM]) | Tuning([SOFTMAX])
    assert list(merged) == [GEMM, SOFTMAX]
    for tuning in (Tuning(), merged):
        tuning.save(tmp_path / "tuning.json")
        assert Tuning.load(tmp_path / "tuning.json") == tuning
    assert json.loads((tmp_path / "tuning.json").read_text()) == json.loads(document(GEMM, SOFTMAX))


def test_a_file_is_whole_while_eight_write_it(tmp_path):
    path = tmp_path / "tuning.json"

    def save_and_load(size):
        Tuning(replace(GEMM, shape=f"a=int32[{2**i}]") for i in range(size)).save(path)
        return len(Tuning.load(path))

    sizes = range(20, 60)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(save_and_load, sizes)) <= set(sizes)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "damaged, or not JSON in UTF-8: .*unexpected end of input"),
        (document(GEMM)[:-20], "damaged.* line 1, column"),
        (document(GEMM).encode("utf-16"), "not JSON in UTF-8"),
        ("[1]", "not a tuning file"),
        ('{"format": 1, "cases": {}}', "not a tuning file"),
        (document(version=2, entries=7), "unknown version 2 .* reads version 1"),
        (document(version="1"), '"version": expected a number, got "1"'),
        (document(entries={}), '"entries": expected an array, got an object'),
        (document(GEMM, replace(GEMM, card=None)), 'entry 2: it has no "card"'),
        (document(replace(GEMM, choice="sm90")), 'entry 1: "choice": expected an object'),
        (document(replace(GEMM, choice={"tiling": 4})), '"tiling": expected a string, got 4'),
        (document(replace(GEMM, microseconds="2,5")), '"microseconds": expected a number'),
    ],
    ids=lambda _: "",
)
def test_names_what_is_wrong_with_a_file(text, message, tmp_path):
    path = tmp_path / "tuning.json"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=f"^{path}: .*{message}"):
        Tuning.load(path)


def test_names_a_path_that_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"none\.json"):
        Tuning.load(tmp_path / "none.json")
    with pytest.raises(ValueError, match="got a folder"):
        Tuning.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"none/tuning\.json"):
        Tuning().save(tmp_path / "none" / "tuning.json")


def test_reads_a_file_as_an_editor_or_a_later_release_leaves_it(tmp_path, capfd):
    reordered = replace(MISFIT, shape="out=float32[4,8]  x=float32[4,8]")
    text = json.dumps(json.loads(document(reordered, note="from Monday")), indent="\t")
    (tmp_path / "tuning.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    with Tuning.load(tmp_path / "tuning.json"):
        mg.softmax(torch.ones(4, 8))
    assert "'implementation=sm80'" in capfd.readouterr().err


def test_skips_what_cannot_apply_with_one_warning(tmp_path):
    unusable = [
        replace(SOFTMAX, card="NVIDIA V100"),
        replace(SOFTMAX, choice={"implementation": "sm70"}),
        replace(GEMM, operator="fft"),
        replace(GEMM, choice={"activation": "relu"}),
        replace(GEMM, shape="a=float32[17,8]"),
    ]
    (tmp_path / "tuning.json").write_text(document(*unusable, replace(GEMM, operator="linear")))
    with warnings.catch_warnings(record=True, action="always") as caught:
        tuning = Tuning.load(tmp_path / "tuning.json")
        with tuning:
            assert mg.gemm(-torch.ones(4, 8), torch.ones(8, 4)).sum() == -128
            assert mg.softmax(torch.ones(4, 8)).sum() == 4
    (warning,) = caught
    for part in ("5 of 6", "NVIDIA V100", "variant 'sm70'", "'fft'", "'activation'", "[17,8]"):
        assert part in str(warning.message)
    assert len(tuning) == 6


@pytest.mark.skipif(not SHIPPED.exists(), reason="needs the sources")
def test_the_shipped_table_names_nothing_that_is_gone(tmp_path):
    entries = [replace(Entry(**each), card="CPU") for each in _native.read_tuning(str(SHIPPED))[0]]
    Tuning(entries).save(tmp_path / "tuning.json")
    assert _native.read_tuning(str(tmp_path / "tuning.json"))[1] == []


@pytest.mark.installed
def test_the_environment_reaches_a_program_without_python(tmp_path):
    def demo(text):
        (tmp_path / "tuning.json").write_text(text)
        return subprocess.run(
            [merganser.install_prefix() / "bin" / "merganser-demo"],
            env=os.environ | {"MERGANSER_TUNING": "tuning.json"},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )

    tuned = demo(document(GEMM, replace(GEMM, card="NVIDIA V100")))
    assert tuned.returncode == 0, tuned.stderr
    assert tuned.stderr.count("warning: tuning.json: skipping 1 of 2") == 1
    damaged = demo("{")
    assert damaged.returncode != 0
    assert "MERGANSER_TUNING: tuning.json: damaged" in damaged.stderr


def test_tune_adds_to_a_file(device, tmp_path, capsys):
    path = tmp_path / "tuning.json"
    Tuning([replace(GEMM, card="NVIDIA V100")]).save(path)
    command = ["tune", "--device", device, "-o", str(path)]
    assert cli.main([*command, "gemm/40x136x264", "softmax_fwd/9x70"]) == 0
    assert "Wrote 2 of 2 entries" in capsys.readouterr().out
    assert cli.main([*command, "gemm/40x136x264", "--least-gain", "1000"]) == 0
    with pytest.warns(UserWarning, match="skipping 1 of 2"):
        assert operators(Tuning.load(path)) == ["gemm", "softmax"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fft/1x1"], "case 'fft/1x1': expected one of"),
        (["gemm/8x8x8", "-o", "/no/such/folder/x.json"], "--output: cannot write"),
        (["gemm/8x8x8", "-o", "notes.txt"], "notes.txt: damaged, or not JSON"),
    ],
)
def test_tune_names_the_mistake(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("Not to be overwritten")
    assert cli.main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err
