"""cross_entropy with inplace_backward=True, through the front ends."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import merganser.torch as mg
from cases import assert_right_gradients, public_results
from cases.cross_entropy import FORWARD as RECORD
from cases.cross_entropy import inputs
from cases.record import assert_close, moved
from cases.rowwise import FP16, FP32
from merganser.compat import quack

in_place = partial(mg.cross_entropy, inplace_backward=True)
SAMPLES = [s for s in RECORD.samples if s.small and s.name != "broadcast_rows"]


def leaf_inputs(device, *shape, **options):
    arguments = moved(inputs(*shape, **options), device)
    return arguments.pop("logits").requires_grad_(), arguments


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.name)
@pytest.mark.parametrize("scale", [1.0, -0.3])
def test_the_logits_become_their_gradient(sample, scale, device):
    arguments = moved(sample.make(), device)
    logits = arguments["logits"].requires_grad_()
    loss = in_place(**arguments)
    upstream = torch.full_like(loss, scale)
    [gradient] = torch.autograd.grad(loss, logits, upstream)
    assert_close([loss], public_results(RECORD, sample), sample.tolerance)
    assert_right_gradients(RECORD, sample, [upstream], [gradient])
    assert gradient.data_ptr() == logits.data_ptr()
    assert not gradient.requires_grad


def test_a_scaled_loss_lifts_float16_gradients_out_of_underflow(device):
    logits, rest = leaf_inputs(device, (4096, 2000), FP16)
    exact = logits.detach().float().requires_grad_()
    (65536 * mg.cross_entropy(exact, **rest)).backward()
    (65536 * in_place(logits, **rest)).backward()
    assert_close([logits.grad], [exact.grad], 2**-11)


def test_trains_on_shifted_logits_of_a_projection(device):
    hidden, rest = leaf_inputs(device, (2, 6, 40), FP32)
    projection = torch.linspace(-1, 1, 40 * 51, device=device).sin().view(40, 51)

    def gradient(function):
        return torch.autograd.grad(
            function((hidden @ projection)[:, :-1], rest["target"][:, 1:]), hidden
        )

    assert_close(gradient(in_place), gradient(mg.cross_entropy), 1e-5)
    with torch.device(device):  # A mode, which sends calls through the dispatcher.
        assert_close(gradient(in_place), gradient(mg.cross_entropy), 1e-5)


def test_logits_stay_when_no_gradient_is_wanted(device):
    logits, rest = leaf_inputs(device)
    before = logits.detach().clone()
    with torch.no_grad():
        in_place(logits, **rest)
    in_place(logits.detach(), **rest)
    assert torch.equal(logits, before)


def test_whatever_else_needs_the_logits_is_refused(device):
    x, rest = leaf_inputs(device)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        in_place(mg.softmax(x), **rest).backward()

    loss = in_place(x * 1, **rest)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    [gradient] = torch.autograd.grad(in_place(x * 1, **rest), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward is not supported"):
        gradient.sum().backward()

    with pytest.raises(ValueError, match="logits: expected distinct elements"):
        in_place(x[:1].expand_as(x), **rest)


def test_torch_compile_says_that_it_keeps_the_logits(device):
    logits, rest = leaf_inputs(device)
    wanted = torch.autograd.grad(mg.cross_entropy(logits, **rest), logits)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: in_place(x, **rest), fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="inplace_backward: under torch.compile"):
        loss = compiled(logits)
    assert_close(torch.autograd.grad(loss, logits), wanted, 0)


def unchecked():
    return saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def with_z_loss(loss, x, scope=nullcontext):
    logits = x * 2
    with scope():
        z_loss = logits.logsumexp(-1).square().mean()
    return z_loss + 3 * loss(logits)


def within(scope, loss, x):
    with scope():
        return with_z_loss(loss, x)


def of_a_saved_result(loss, x):
    with unchecked():
        logits = x.tanh()
    return loss(logits[:, :])


HOOKED = {
    "checkpoint": partial(checkpoint, with_z_loss, use_reentrant=False),
    "save_on_cpu": partial(within, save_on_cpu),
    "hooks": partial(within, unchecked),
    "hooks_around_another_reader": partial(with_z_loss, scope=unchecked),
    "hooks_around_the_source": of_a_saved_result,
}


@pytest.mark.parametrize("model", HOOKED)
@pytest.mark.parametrize("function", [mg.cross_entropy, quack.cross_entropy], ids=["own", "quack"])
def test_logits_that_autograd_does_not_watch_are_kept(function, model, device):
    x, rest = leaf_inputs(device, (6, 40), FP32)
    wanted = torch.autograd.grad(HOOKED[model](partial(function, **rest), x), x)
    with pytest.warns(
        UserWarning, match="inplace_backward: .* the gradient is a tensor of its own"
    ):
        loss = HOOKED[model](partial(function, **rest, inplace_backward=True), x)
    assert_close(torch.autograd.grad(loss, x), wanted, 1e-6)


@pytest.mark.filterwarnings("error:.*inplace_backward")
@pytest.mark.parametrize("linear", [torch.nn.functional.linear, mg.linear], ids=["torch", "own"])
def test_a_checkpointed_model_still_trains_its_loss_in_place(linear, device):
    x, rest = leaf_inputs(device, (2, 6, 40))
    logits = linear(checkpoint(torch.tanh, x, use_reentrant=False), x.new_ones(40, 40))
    rows = logits.flatten(0, 1)
    [gradient] = torch.autograd.grad(in_place(rows, rest["target"].flatten()), logits)
    assert gradient.data_ptr() == logits.data_ptr()
