"""The adapter for QuACK's row operators, against PyTorch in float64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from cases.record import assert_close
from cases.rowwise import SOFTMAX as RECORD  # noqa: F401
from cases.rowwise import normal
from merganser.compat import quack
from merganser.compat.quack.cross_entropy import cross_entropy_bwd, cross_entropy_fwd
from merganser.compat.quack.rmsnorm import (
    QuackRMSNorm,
    layernorm_bwd,
    layernorm_fwd,
    rmsnorm_bwd,
    rmsnorm_fwd,
)
from merganser.compat.quack.softmax import softmax_bwd, softmax_fwd

ROWS, WIDTH = 6, 72
MATRIX = (ROWS, WIDTH)
TOLERANCE = 1e-5


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    if request.param == "eager":
        return lambda function: function
    torch.compiler.reset()
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def leaves(device, *shapes):
    return [normal(s, torch.float32, i).to(device).requires_grad_() for i, s in enumerate(shapes)]


def labels(device):
    """Targets of which one is ignored, and class weights."""
    target = torch.tensor([0, 5, -100, WIDTH - 1, 9, 5], device=device)
    return target, torch.linspace(0.5, 2, WIDTH, device=device)


def inverse_rms(y):
    return (y.double().square().mean(-1) + 1e-6).rsqrt()


def reference_rms(y, weight=1.0, bias=0.0):
    return y * inverse_rms(y)[..., None] * weight + bias


def assert_untracked_and_close(results, expected):
    assert not any(result.requires_grad for result in results)
    assert_close(results, expected, TOLERANCE)


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_name_is_a_function_and_a_submodule_and_needs_no_jax():
    run_python("""
import sys
from merganser.compat.quack import softmax
from merganser.compat.quack.softmax import softmax_fwd
from merganser.compat.quack.rmsnorm import rmsnorm
from merganser.compat import quack
assert quack.rmsnorm is rmsnorm and quack.softmax is softmax and callable(quack.cross_entropy)
assert not hasattr(quack, "gemm") and "jax" not in sys.modules
""")


def test_softmax_for_jax_needs_no_pytorch():
    pytest.importorskip("jax")
    run_python("""
import sys, jax, numpy
sys.modules["torch"] = None  # as if it were not installed
from merganser.compat.quack.softmax_jax import softmax
x = numpy.linspace(-2, 2, 24, dtype="float32").reshape(3, 8)
ours, theirs = (jax.vjp(f, jax.numpy.asarray(x)) for f in (jax.jit(softmax), jax.nn.softmax))
numpy.testing.assert_allclose(ours[0], theirs[0], atol=1e-6)
numpy.testing.assert_allclose(ours[1](x)[0], theirs[1](x)[0], atol=1e-6)
""")


@pytest.mark.parametrize("prenorm", [False, True])
def test_rmsnorm_with_a_residual_and_weights_for_each_head(prenorm, wrap, device):
    shape = (2, 3, *MATRIX)
    *inputs, upstream = leaves(device, shape, MATRIX, MATRIX, shape, shape)
    x, weight, bias, residual = inputs
    result = wrap(lambda *a: quack.rmsnorm(*a, prenorm=prenorm, weight_offset=1.0))(*inputs)
    y = x.double() + residual
    ours = result if prenorm else [result]
    expected = [reference_rms(y, weight + 1, bias), y][: len(ours)]
    assert_close(ours, expected, TOLERANCE)
    gradients = (torch.autograd.grad(r, inputs, [upstream] * len(r)) for r in (ours, expected))
    assert_close(*gradients, TOLERANCE)


def test_with_no_residual_the_sum_is_x(wrap, device):
    x = normal(MATRIX, torch.bfloat16, 0).to(device)
    for function, options in ((quack.rmsnorm, {"prenorm": True}), (rmsnorm_fwd, {})):
        assert wrap(function)(x, **options)[1] is x
        dtypes = {"out_dtype": torch.float32, "residual_dtype": torch.float32}
        out, y, *_ = wrap(function)(x, **dtypes, **options)
        assert out.dtype == y.dtype == torch.float32
        assert_close([out, y], [reference_rms(x), x], TOLERANCE)


def test_the_module_takes_the_state_of_pytorchs(wrap, device):
    theirs = torch.nn.RMSNorm(WIDTH, eps=0.1, device=device, dtype=torch.float64)
    torch.nn.init.normal_(theirs.weight)
    ours = QuackRMSNorm(WIDTH, eps=0.1, device=device)
    ours.load_state_dict(theirs.state_dict())
    [x] = leaves(device, MATRIX)
    assert_close([wrap(ours)(x)], [theirs(x.double())], TOLERANCE)


@pytest.mark.parametrize("shape", [MATRIX, (3, *MATRIX)], ids=["rows", "heads"])
def test_rmsnorm_in_two_passes(shape, wrap, device):
    *inputs, dout, dy = leaves(device, shape, shape[1:], shape[1:], shape, shape, shape)
    x, weight, bias, residual = inputs
    out, y, rstd = wrap(rmsnorm_fwd)(*inputs, store_rstd=True, weight_offset=1.0)
    exact = x.double() + residual
    expected = [reference_rms(exact, weight + 1, bias), exact]
    assert_untracked_and_close([out, y, rstd], [*expected, inverse_rms(exact)])
    gradients = wrap(rmsnorm_bwd)(y, weight, dout, rstd, dy, True, True, 1.0)
    assert_untracked_and_close(gradients, torch.autograd.grad(expected, inputs, [dout, dy]))


def test_rmsnorm_gives_none_for_what_is_absent(device):
    x, dout = leaves(device, MATRIX, MATRIX)
    assert rmsnorm_fwd(x)[2] is None
    rstd = inverse_rms(x).float()
    assert rmsnorm_bwd(x, None, dout, rstd)[1:] == (None, None, None)
    dx, dweight, dbias, dresidual = rmsnorm_bwd(x, None, dout, rstd, dout.half(), has_bias=True)
    assert dweight is None
    assert_close([dbias], [dout.double().sum(0)], TOLERANCE)
    assert (dx.dtype, dresidual.dtype) == (torch.float32, torch.float16)
    assert_close([dresidual], [dx], 1e-3)


def test_layernorm_in_two_passes(wrap, device):
    *inputs, dout = leaves(device, MATRIX, WIDTH, WIDTH, MATRIX)
    x, weight, bias = (tensor.double() for tensor in inputs)
    out = F.layer_norm(x, [WIDTH], weight, bias, 0.1)
    rstd, mean = (x.var(-1, correction=0) + 0.1).rsqrt(), x.mean(-1)
    forward, backward = wrap(layernorm_fwd), wrap(layernorm_bwd)
    assert_untracked_and_close([forward(*inputs, 0.1)], [out])
    assert_untracked_and_close(forward(*inputs, 0.1, return_rstd=True), [out, rstd])
    assert_untracked_and_close(forward(*inputs, 0.1, return_mean=True), [out, mean])
    assert_untracked_and_close(forward(*inputs, 0.1, True, True), [out, rstd, mean])
    arguments = (*inputs[:2], dout, rstd.float(), mean.float())
    assert_untracked_and_close(backward(*arguments), torch.autograd.grad(out, inputs, dout))
    assert backward(*arguments, has_bias=False)[2] is None


def test_softmax(wrap, device):
    x, dy = leaves(device, MATRIX, MATRIX)
    y, expected = wrap(quack.softmax)(x), x.double().softmax(-1)
    [dx] = torch.autograd.grad(expected, x, dy)
    assert_close([y, *torch.autograd.grad(y, x, dy)], [expected, dx], TOLERANCE)
    assert_untracked_and_close([wrap(softmax_fwd)(x), wrap(softmax_bwd)(dy, y)], [expected, dx])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("in_place", [False, True])
def test_cross_entropy_keeps_the_logits_until_the_backward_pass(reduction, in_place, wrap, device):
    [x], (target, weight) = leaves(device, MATRIX), labels(device)
    logits = x.clone()
    partial = x.detach().view(ROWS, -1, 8).logsumexp(-1)
    loss = wrap(quack.cross_entropy)(logits, target, partial, weight, -100, reduction, in_place)
    assert torch.equal(logits, x)
    expected = F.cross_entropy(x.double(), target, weight.double(), reduction=reduction)
    upstream = normal(loss.shape, torch.float32, 1).to(device)
    ours, theirs = ([r, *torch.autograd.grad(r, x, upstream)] for r in (loss, expected))
    assert_close(ours, theirs, TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_in_place_gradient_lies_in_the_logits(dtype, device):
    x = normal(MATRIX, dtype, 0).to(device).requires_grad_()
    logits, (target, _) = x.clone(), labels(device)
    [dx] = torch.autograd.grad(quack.cross_entropy(logits, target, inplace_backward=True), logits)
    assert dx.data_ptr() == logits.data_ptr()
    assert_close([dx], torch.autograd.grad(F.cross_entropy(x.double(), target), x), 1e-2)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_cross_entropy_in_two_passes(weighted, in_place, wrap, device):
    (x, dloss), (target, weight) = leaves(device, MATRIX, ROWS), labels(device)
    loss = F.cross_entropy(
        x.double(), target, weight.double() if weighted else None, reduction="none"
    )
    lse = x.double().logsumexp(-1) * (target >= 0)
    [dx] = torch.autograd.grad(loss.sum(), x, retain_graph=True)
    options = {"weight": weight if weighted else None, "inplace_backward": in_place}
    forward, logits = wrap(cross_entropy_fwd), x.detach().clone()
    assert_untracked_and_close([forward(x, target, **options)], [loss])
    assert_untracked_and_close(forward(x, target, return_lse=True, **options), [loss, lse])
    results = forward(logits, target, return_lse=True, return_dx=True, **options)
    assert_untracked_and_close(results, [loss, lse, dx])
    assert (results[2] is logits) == in_place

    logits = x.detach().clone()
    ours = wrap(cross_entropy_bwd)(logits, target, dloss, results[1], **options)
    assert_untracked_and_close([ours], torch.autograd.grad(loss, x, dloss))
    assert (ours is logits) == (in_place and forward is cross_entropy_fwd)


def test_what_is_not_supported_names_itself(device):
    (x, weight), (target, _) = leaves(device, MATRIX, WIDTH), labels(device)
    with pytest.raises(NotImplementedError, match="target_logit"):
        cross_entropy_fwd(x, target, target_logit=x)
    for in_place in (False, True):
        loss = quack.cross_entropy(x, target, weight=weight, inplace_backward=in_place)
        with pytest.raises(NotImplementedError, match="weight"):
            loss.backward()


@pytest.mark.parametrize("offset", [0.0, 1000.0, -1e9])
def test_the_backward_pass_needs_no_more_than_a_float32_lse(offset, device):
    logits = torch.linspace(-3, 3, 2 * 300, device=device).view(2, 300) + offset
    target, ones = torch.tensor([7, 300], device=device), torch.ones(2, device=device)
    exact = logits.double().softmax(-1)[0]
    exact[7] -= 1
    dx = cross_entropy_bwd(logits, target, ones, logits.double().logsumexp(-1).float())
    assert_close([dx[0]], [exact], 2e-6)
    assert dx[1].isnan().all()  # Its target is out of range.


def test_an_lse_of_more_classes_is_taken_as_it_is(device):
    logits = torch.full((1, 8), 1000.0, device=device)
    lse, target = logits[:, 0] + 5, torch.tensor([0], device=device)
    dx = cross_entropy_bwd(logits, target, torch.ones_like(lse), lse)
    assert_close([dx[0, 1:]], [torch.full((7,), -5.0).exp()], 2e-6)


def test_the_two_passes_keep_logits_under_saved_tensor_hooks(device):
    logits = torch.linspace(-3, 3, 20, device=device).view(2, 10).requires_grad_()
    target, before = torch.tensor([1, 2], device=device), logits.detach().clone()
    with torch.autograd.graph.save_on_cpu():
        loss, lse, dx = cross_entropy_fwd(
            logits, target, return_lse=True, return_dx=True, inplace_backward=True
        )
        again = cross_entropy_bwd(logits, target, torch.ones_like(loss), lse, inplace_backward=True)
    assert torch.equal(logits, before)
    assert_close([dx], [again], 1e-6)
