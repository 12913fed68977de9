"""What is particular to the row operators. Their records in cases/ drive the general suites."""

import pytest
import torch

import merganser.torch as mg
from cases.cross_entropy import FORWARD as LOSS
from cases.record import assert_close, assert_same_bits
from cases.rowwise import SOFTMAX as RECORD
from cases.rowwise import normal
from harness import Call, variants
from merganser.torch import nn

each_function = pytest.mark.parametrize(
    "function", [mg.softmax, mg.rms_norm, mg.layer_norm], ids=lambda f: f.__name__
)


@pytest.mark.parametrize("variant", variants(RECORD))
@pytest.mark.parametrize("width", [5, 3000, 70000])
def test_softmax_shows_a_nan_or_an_empty_row(variant, width):
    x = torch.zeros(3, width)
    x[0, -1] = torch.nan
    x[1] = -torch.inf
    [out] = Call(RECORD, variant, {"x": x}).run()
    assert out[:2].isnan().all()
    assert_close([out[2]], [torch.full((width,), 1 / width)], 1e-6)


@pytest.mark.parametrize("variant", variants(LOSS))
@pytest.mark.sanitize
@pytest.mark.parametrize("target", [-1, 100, 2**40])
def test_a_target_out_of_range_gives_nan_in_its_row(variant, target):
    arguments = {
        "logits": torch.zeros(2, 100),
        "target": torch.tensor([target, 3]),
        "weight": torch.ones(100),
    }
    loss, *_ = Call(LOSS, variant, arguments | {"reduction": "none"}).run()
    assert loss[0].isnan()
    assert_close([loss[1]], [torch.tensor(100.0).log()], 1e-6)
    assert Call(LOSS, variant, arguments).run()[0].isnan()


def test_merganser_check_names_a_target_out_of_range(device, monkeypatch):
    monkeypatch.setenv("MERGANSER_CHECK", "1")
    logits = torch.zeros(2, 2, 5, device=device)
    assert mg.cross_entropy(logits, torch.tensor([[0, -100], [4, 1]], device=device)).isfinite()
    with pytest.raises(ValueError, match=r"target: expected entry 2 in \[0, 5\) or -100, got 5"):
        mg.cross_entropy(logits, torch.tensor([[0, -100], [5, 1]], device=device))


def test_class_weights_have_no_gradient():
    weight = torch.ones(5, requires_grad=True)
    with pytest.raises(NotImplementedError, match="weight: it has no gradient"):
        mg.cross_entropy(torch.zeros(2, 5), torch.tensor([0, 1]), weight=weight).backward()


def test_a_gradient_of_the_residual_sum_alone(device):
    x = normal((3, 8), torch.float32, 0).to(device).requires_grad_()
    mg.rms_norm(x, residual=x)[1].sum().backward()
    assert (x.grad == 2).all()


def test_a_loss_leaves_its_logits_alone_and_ignored_rows_may_hold_nan(device):
    x = normal((4, 50), torch.float32, 0).to(device).requires_grad_()
    target = torch.tensor([1, -100, 3, 4], device=device)
    probabilities = mg.softmax(x)
    before = probabilities.detach().clone()
    logits = probabilities.where(target[:, None] >= 0, torch.nan)
    ours = torch.autograd.grad(mg.cross_entropy(logits, target), x)
    assert torch.equal(probabilities, before)
    assert_close(
        ours, torch.autograd.grad(torch.nn.functional.cross_entropy(x.softmax(-1), target), x), 1e-5
    )


@each_function
def test_a_gradient_with_stride_0(function, device):
    x = normal((4, 6, 40), torch.float32, 0).to(device).requires_grad_()
    out = function(x)
    [of_sum] = torch.autograd.grad(out.sum(), x, retain_graph=True)
    assert_same_bits([of_sum], torch.autograd.grad(out, x, torch.ones_like(out)))


@each_function
def test_a_gradient_of_zeros_with_no_memory(function, device):
    x = normal((4, 40), torch.float32, 0).to(device).requires_grad_()
    function(x).sgn().sum().backward()
    assert (x.grad == 0).all()


@each_function
def test_leading_axes_that_do_not_merge(function, device):
    x = normal((2, 3, 4, 5, 16), torch.bfloat16, 0).to(device).transpose(0, 1)
    assert_same_bits([function(x)], [function(x.contiguous())])


@each_function
def test_compiled_for_two_axes_and_then_four(function, device):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for shape in ((3, 32), (2, 3, 4, 48)):
        x = normal(shape, torch.float32, 0).to(device)
        with torch.autocast(device, dtype=torch.bfloat16):
            assert_same_bits([compiled(x)], [function(x)])


@pytest.mark.parametrize("name", nn.__all__)
@pytest.mark.parametrize(
    ("shape", "options"), [(40, {}), ((6, 40), {"eps": 0.1}), (40, {"elementwise_affine": False})]
)
def test_modules_stand_in_for_pytorchs(name, shape, options, device):
    theirs = getattr(torch.nn, name)(shape, device=device, **options)
    for seed, parameter in enumerate(theirs.parameters()):
        parameter.data.copy_(normal(parameter.shape, torch.float32, seed))
    ours = getattr(nn, name)(shape, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    x = 1e-3 * normal((4, 6, 40), torch.float32, 9).to(device).requires_grad_()
    upstream = normal(x.shape, torch.float32, 10).to(device)

    def results(module):
        out = module(x)
        return out, *torch.autograd.grad(out, [x, *module.parameters()], upstream)

    assert_close(results(ours), results(theirs), 1e-5)
    with pytest.raises(ValueError, match="x: expected it to end in"):
        ours(x[..., 1:])


@pytest.mark.gpu
def test_softmax_over_more_than_2_to_the_31_elements():
    if torch.cuda.get_device_properties().total_memory < 60e9:
        pytest.skip("needs a GPU with 60 GB")
    x = torch.zeros(1_100_000_000, 2, dtype=torch.float16, device="cuda")
    x[-4:] = normal((4, 2), torch.float16, 0)
    last = x[-4:].clone().requires_grad_()
    out, alone = mg.softmax(x.requires_grad_()), mg.softmax(last)
    [grad], [grad_alone] = torch.autograd.grad(out, x, x), torch.autograd.grad(alone, last, last)
    assert_close((out[-4:], grad[-4:]), (alone, grad_alone), 1e-3)
    del x, out, grad
    torch.cuda.empty_cache()
