"""What the record of the linear loss cannot show: memory, frozen inputs, ranges and repeats."""

import inspect
from math import prod

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import merganser.torch as mg
from cases.linear_cross_entropy import (
    BACKWARD,
    EVERYTHING,
    FORWARD,
    confident,
    gradients,
    inputs,
    loss_and_logits,
    poisoned,
)
from cases.record import assert_close, assert_same_bits, changed, misaligned, moved, transposed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES
from harness import Call, device_of, variants, with_defaults
from merganser import _native
from merganser.compat.quack.linear_cross_entropy import chunked_linear_cross_entropy

RECORD = FORWARD

each_way = pytest.mark.parametrize(
    "way",
    [{}, {"reduction": "none"}, {"chunk_size": 8}, {"chunk_size": 8, "reduction": "none"}],
    ids=["kept", "kept_rows", "early", "again"],
)
each_variant = pytest.mark.parametrize(
    "variant", [v for v in variants(FORWARD) if v.values != ("sm100",)]
)


def trainable(arguments, variant, trained=("x", "weight")):
    """The loss and its leaves."""
    Call(FORWARD, variant, arguments)  # It skips the test on a card that lacks the variant.
    arguments = moved(arguments, device_of(variant))
    leaves = [arguments[name].requires_grad_() for name in trained]
    return mg.linear_cross_entropy(**arguments, implementation=variant), leaves


def train(arguments, variant, upstream=1.0, **options):
    loss, leaves = trainable(arguments, variant, **options)
    return loss, *torch.autograd.grad(loss, leaves, torch.full_like(loss, upstream))


@each_variant
@each_way
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_trains_and_gives_the_same_float32_loss_with_no_gradient(variant, way, options):
    arguments = inputs(**way, **options)
    loss, *got = train(arguments, variant, upstream=-3.0)
    assert_close([loss], loss_and_logits(**arguments)[:1], 2e-5)
    assert_close(got, [-3 * x for x in gradients(**arguments)[:2]], 2 * TOLERANCES[BF16])
    assert_same_bits([trainable(arguments, variant, ())[0]], [loss])


@each_variant
def test_a_confident_answer_keeps_its_digits(variant):
    arguments = confident(reduction="none")
    wanted = loss_and_logits(**arguments)[0]
    assert 0 < wanted.max() < 1e-5
    assert torch.allclose(train(arguments, variant)[0].cpu().double(), wanted, rtol=1e-3, atol=0)


@each_variant
@pytest.mark.parametrize("chunk_size", [{}, {"chunk_size": 1024}], ids=["kept", "early"])
def test_float16_survives_a_long_mean_and_a_scaled_loss(variant, chunk_size):
    """Over the count of tokens, most probabilities are near float16's smallest number. They are
    all that a class that is never the target has."""
    arguments = inputs(4096, 8, 512, FP16, **chunk_size)
    arguments["target"] %= 8
    _, grad_x, grad_weight = train(arguments, variant, upstream=2.0**16)
    of_x, of_weight, _ = (2**16 * gradient for gradient in gradients(**arguments))
    assert_close([grad_x, grad_weight[8:]], [of_x, of_weight[8:]], 2 * TOLERANCES[FP16])


@each_variant
@each_way
@pytest.mark.parametrize("trained", [0, 1], ids=["x", "weight"])
def test_a_frozen_input_changes_no_bit_of_the_other_gradient(variant, way, trained):
    alone = train(inputs(**way), variant, trained=[("x", "weight")[trained]])
    assert_same_bits(alone[1:], [train(inputs(**way), variant)[1 + trained]])


@pytest.mark.parametrize(("trained", "shape"), [("x", (3, 7, 32)), ("weight", (100, 32))])
def test_a_frozen_input_gets_no_gradient(trained, shape):
    shapes = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs):
            results = operator(*args, **kwargs)
            if operator.namespace == "merganser":
                shapes.append([x.shape for x in results])
            return results

    arguments = inputs(chunk_size=8)
    arguments[trained].requires_grad_()
    with Watcher():
        mg.linear_cross_entropy(**arguments).backward()
    assert shapes == [[(), shape], [shape]]


@each_variant
@each_way
def test_the_backward_pass_may_run_twice(variant, way):
    loss, leaves = trainable(inputs(**way), variant)
    first = torch.autograd.grad(3 * loss.sum(), leaves, retain_graph=True)
    assert_same_bits(torch.autograd.grad(3 * loss.sum(), leaves), first)


@each_variant
@each_way
def test_ignored_tokens_give_exact_zeros(variant, way):
    arguments = poisoned(**way)
    _, grad_x, grad_weight = train(arguments, variant)
    assert not grad_x.cpu()[arguments["target"] == -100].any()
    assert grad_weight.isfinite().all()

    arguments["target"].fill_(-100)
    loss, grad_x, grad_weight = train(arguments, variant, upstream=torch.nan)
    assert not loss.any() if loss.ndim else loss.isnan()
    assert not grad_x.any()
    assert not grad_weight.any()


@each_variant
@pytest.mark.parametrize("bad", [-1, 100, 127, 2**40])
def test_a_target_out_of_range_gives_nan_or_an_error(variant, bad, monkeypatch):
    arguments = inputs(21, reduction="none")
    arguments["target"][20] = bad
    loss = Call(FORWARD, variant, arguments).run()[0]
    assert loss.isnan().tolist() == [False] * 20 + [True]
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    with pytest.raises(ValueError, match=rf"target: expected entry 20 in \[0, 100\) .* got {bad}"):
        train(arguments, variant)


@pytest.mark.parametrize(
    ("sample", "changes", "message"),
    [
        ("usual", {"x": transposed(0, 1)}, "x: expected its first 2 axes to merge"),
        ("usual", {"row_scale": None}, "row_scale: expected it and logit_gradient together"),
        ("usual", {"logit_gradient": lambda g: g[:, :100]}, "logit_gradient: expected shape"),
        ("usual", {"logit_gradient": misaligned}, "logit_gradient: expected contiguous"),
        ("usual", {"early_grad_x": torch.ones(3, 7, 32)}, "early_grad_x: expected either it or"),
        ("early_dv", {"early_grad_x": None}, "early_grad_x: expected it for grad_x"),
        ("again_dv", {"early_grad_x": torch.ones(21, 32)}, "early_grad_x: expected a sum or"),
    ],
)
def test_names_mistakes_that_only_cpp_can_make(sample, changes, message):
    [make] = (each.make for each in BACKWARD.samples if each.name == sample)
    with pytest.raises(ValueError, match=message):
        Call(BACKWARD, "cpu", changed(make, **changes)())


def test_autocast_rounds_the_operands(device):
    arguments = moved(inputs(dtype=FP32), device)
    rounded = {name: arguments[name].to(BF16) for name in ("x", "weight")}
    arguments["weight"].requires_grad_()
    with torch.autocast(device, BF16):
        loss = mg.linear_cross_entropy(**arguments, inplace_backward=True)
    assert_same_bits([loss], [mg.linear_cross_entropy(**arguments | rounded)])
    assert torch.autograd.grad(loss, arguments["weight"])[0].dtype == FP32


def test_takes_every_option_of_cross_entropy():
    ours = inspect.signature(mg.linear_cross_entropy).parameters
    for name, option in inspect.signature(mg.cross_entropy).parameters.items():
        if option.kind == option.KEYWORD_ONLY:
            assert ours["class_weight" if name == "weight" else name].default == option.default


def gpu_bytes(tokens, wanted="x,weight", **options):
    """The most that a step holds on a GPU beyond its inputs, with Llama 3's head."""
    call = options | {
        "x": torch.empty(tokens, 4096, dtype=BF16, device="meta"),
        "weight": torch.empty(128256, 4096, dtype=BF16, device="meta"),
        "target": torch.empty(tokens, dtype=torch.int64, device="meta"),
        "wanted": wanted,
    }

    def described(x):
        return (str(x.dtype).removeprefix("torch."), tuple(x.shape)) if hasattr(x, "shape") else x

    def size(outputs):
        dtypes = [getattr(torch, described(x)[0]) for x in outputs.values()]
        return sum(
            prod(x.shape) * d.itemsize for x, d in zip(outputs.values(), dtypes, strict=True)
        )

    def run(record, given):
        arguments = with_defaults(record, given)
        outputs = record.operator.outputs(arguments)
        values = map(described, record.operator.values(arguments, outputs))
        return outputs, size(outputs) + _native.workspace_size(record.name, *values)

    saved, forward = run(FORWARD, call)
    backward = run(BACKWARD, call | saved | {"grad_loss": saved["loss"]})[1]
    return max(forward, size(saved) + backward)


def test_memory_follows_from_shapes_and_is_bounded():
    logits, gradient_of_weight = 8192 * 128256 * 2, 128256 * 4096 * 2
    assert logits + gradient_of_weight < gpu_bytes(8192) < 3.25e9
    assert gpu_bytes(8192, wanted="x") < 2.2e9
    assert gpu_bytes(8192, wanted="") < logits / 50
    assert gpu_bytes(2**24, wanted="") < 2**27
    for reduction in ("mean", "none"):
        for tokens in (2**14, 2**24):
            # Each gradient may be held in float32 and in 16 bits.
            gradients = 3 * (gradient_of_weight + tokens * 4096 * 2)
            assert gpu_bytes(tokens, reduction=reduction) < gradients + 1.1 * 2**30


@pytest.mark.gpu
def test_the_measured_peak_is_small_and_the_gradients_right_at_full_size():
    torch.manual_seed(0)
    x = torch.randn(8192, 4096, dtype=BF16, device="cuda", requires_grad=True)
    weight = torch.randn(128256, 4096, dtype=BF16, device="cuda").div_(32).requires_grad_()
    target = torch.randint(128256, (8192,), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = torch.autograd.grad(mg.linear_cross_entropy(x, weight, target), (x, weight))
    assert torch.cuda.max_memory_allocated() - before <= 3.3e9

    chunked = mg.linear_cross_entropy(x, weight, target, chunk_size=4096)
    plain = torch.nn.functional.cross_entropy((x @ weight.T).float(), target)
    for other in (chunked, plain):
        for ours, theirs in zip(got, torch.autograd.grad(other, (x, weight)), strict=True):
            assert (ours - theirs).float().norm() < 2**-7 * theirs.float().norm()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_as_quack(reduction, device):
    arguments = inputs(reduction=reduction, ignore_index=3)
    x, weight, target = (arguments[name].to(device) for name in ("x", "weight", "target"))
    leaves = [x.detach().requires_grad_(), weight.detach().requires_grad_()]
    loss = chunked_linear_cross_entropy(*leaves, target.flatten(), 8, 3, reduction, tuned=False)
    wanted = [loss_and_logits(**arguments)[0], *gradients(**arguments)[:2]]
    assert_close([loss, *torch.autograd.grad(loss, leaves)], wanted, 2 * TOLERANCES[BF16])
    with pytest.raises(ValueError, match="reduction: expected mean or sum"):
        chunked_linear_cross_entropy(x, weight, target, reduction="none")
