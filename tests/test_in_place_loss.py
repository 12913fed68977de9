"""cross_entropy with inplace_backward=True, through the front ends."""

from functools import partial

import pytest
import torch

import merganser.torch as mg
from cases import assert_right_gradients, public_results
from cases.cross_entropy import FORWARD as RECORD
from cases.cross_entropy import inputs
from cases.record import assert_close, moved
from cases.rowwise import FP16, FP32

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
