"""The PyTorch front end, for every operator."""

import inspect

import pytest
import torch

import merganser.torch as mg
from cases import FIRST_SAMPLES, MISTAKES, SMALL_SAMPLES, expected
from cases.record import assert_close, assert_same_bits, moved

each_operator = pytest.mark.parametrize(("record", "sample"), FIRST_SAMPLES)


@pytest.mark.parametrize(("record", "sample"), SMALL_SAMPLES)
def test_matches_float64(record, sample, device):
    try:
        outputs = getattr(mg, record.name)(**moved(sample.make(), device))
    except NotImplementedError as refusal:
        assert device == "cuda"
        pytest.skip(str(refusal))
    assert all(output.device.type == device for output in outputs)
    assert_close(outputs, expected(record, sample), sample.tolerance)


@pytest.mark.parametrize(("record", "mistake"), MISTAKES)
def test_names_the_mistake(record, mistake, device):
    with pytest.raises(mistake.error, match=rf"^\[{record.name}\] {mistake.message}"):
        getattr(mg, record.name)(**moved(mistake.make(), device))


@each_operator
def test_compiles_into_one_graph(record, sample, device):
    function, arguments = getattr(mg, record.name), moved(sample.make(), device)
    torch.compiler.reset()
    compiled = torch.compile(lambda given: function(**given), fullgraph=True)
    assert_same_bits(compiled(arguments), function(**arguments))


@each_operator
def test_passes_opcheck(record, sample, device):
    bound = inspect.signature(getattr(mg, record.name)).bind(**moved(sample.make(), device))
    bound.apply_defaults()
    values = tuple(record.operator.checked(bound.arguments, (torch.Tensor,)).values())
    results = torch.library.opcheck(getattr(torch.ops.merganser, record.name).default, values)
    assert set(results.values()) == {"SUCCESS"}


@each_operator
def test_meta_tensors_give_shapes(record, sample):
    outputs = getattr(mg, record.name)(**moved(sample.make(), "meta"))
    assert [x.shape for x in outputs] == [x.shape for x in expected(record, sample)]


@each_operator
@pytest.mark.parametrize("compiled", [False, True])
def test_a_missing_backward_fails_only_when_it_runs(record, sample, compiled):
    function, arguments = getattr(mg, record.name), sample.make()
    next(iter(arguments.values())).requires_grad_()
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    outputs = function(**arguments)
    assert_close(outputs, expected(record, sample), sample.tolerance)
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        outputs[0].sum().backward()


@each_operator
def test_one_meta_tensor_is_named(record, sample):
    arguments = sample.make()
    name = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)][-1]
    with pytest.raises(ValueError, match=f"{name}: expected device cpu, got meta"):
        getattr(mg, record.name)(**arguments | {name: arguments[name].to("meta")})


@each_operator
def test_forward_mode_is_refused(record, sample):
    arguments = sample.make()
    name, first = next(iter(arguments.items()))
    with pytest.raises(NotImplementedError, match=f"{name}: no forward-mode derivative"):
        torch.func.jvp(
            lambda x: getattr(mg, record.name)(**arguments | {name: x}), (first,), (first,)
        )


@each_operator
def test_a_variant_for_other_hardware_says_why(record, sample, device):
    variant = "sm90" if device == "cpu" else "cpu"
    with pytest.raises(NotImplementedError, match=f"implementation: {variant} needs tensors on"):
        getattr(mg, record.name)(**moved(sample.make(), device), implementation=variant)


@pytest.mark.gpu
@each_operator
def test_a_tensor_on_another_device_is_named(record, sample):
    arguments = moved(sample.make(), "cuda")
    name = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)][-1]
    with pytest.raises(ValueError, match=f"{name}: expected device cuda:0, got cpu"):
        getattr(mg, record.name)(**arguments | {name: arguments[name].cpu()})


@pytest.mark.gpu
@each_operator
def test_runs_on_the_current_stream(record, sample):
    function, arguments = getattr(mg, record.name), moved(sample.make(), "cuda")
    outputs = function(**arguments)
    name, first = next(iter(arguments.items()))
    late = torch.zeros_like(first)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream, the call would overtake the copy.
        late.copy_(first)
        on_side_stream = function(**arguments | {name: late})
    torch.cuda.synchronize()
    assert_same_bits(on_side_stream, outputs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operator
def test_runs_on_a_device_that_is_not_current(record, sample):
    outputs = getattr(mg, record.name)(**moved(sample.make(), "cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_close(outputs, expected(record, sample), sample.tolerance)
