"""The JAX front end, for every operator."""

import inspect
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import merganser.jax as mg
import merganser.torch
from cases import FIRST_SAMPLES, MISTAKES, SMALL_SAMPLES, expected, kda
from cases.record import assert_close

each_operator = pytest.mark.parametrize(("record", "sample"), FIRST_SAMPLES)


def split(arguments, device):
    """The arrays, placed on `device`, and the options."""

    def convert(x):
        array = x.float().numpy().astype(jnp.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
        return jax.device_put(array, jax.devices(device)[0])

    arrays = {name: convert(x) for name, x in arguments.items() if isinstance(x, torch.Tensor)}
    return arrays, {name: x for name, x in arguments.items() if name not in arrays}


def to_torch(outputs):
    return [torch.tensor(np.asarray(x, dtype=np.float32)) for x in outputs]


@pytest.mark.parametrize(("record", "sample"), SMALL_SAMPLES)
def test_matches_float64_under_jit(record, sample, device):
    arrays, options = split(sample.make(), device)
    try:
        outputs = jax.jit(partial(getattr(mg, record.name), **options))(**arrays)
    except NotImplementedError as refusal:
        assert device == "cuda"
        pytest.skip(str(refusal))
    assert_close(to_torch(outputs), expected(record, sample), sample.tolerance)


@each_operator
@pytest.mark.parametrize("jit_disabled", [False, True])
def test_runs_eagerly(record, sample, device, jit_disabled):
    arrays, options = split(sample.make(), device)
    with jax.disable_jit(jit_disabled):
        outputs = getattr(mg, record.name)(**arrays, **options)
    assert all(x.devices() == {jax.devices(device)[0]} for x in outputs)
    assert_close(to_torch(outputs), expected(record, sample), sample.tolerance)


@pytest.mark.parametrize(("record", "mistake"), MISTAKES)
def test_names_the_mistake_while_tracing(record, mistake):
    arrays, options = split(mistake.make(), "cpu")
    with pytest.raises(mistake.error, match=rf"^\[{record.name}\] {mistake.message}"):
        jax.eval_shape(partial(getattr(mg, record.name), **options), **arrays)


@each_operator
def test_a_variant_for_other_hardware_says_why(record, sample, device):
    arrays, options = split(sample.make(), device)
    variant = "sm90" if device == "cpu" else "cpu"
    with pytest.raises(NotImplementedError, match=f"implementation: {variant} needs tensors on"):
        getattr(mg, record.name)(**arrays, **options, implementation=variant)


@pytest.mark.gpu
@each_operator
def test_gives_the_bits_that_pytorch_gives(record, sample):
    arguments = sample.make()
    arrays, options = split(arguments, "cuda")
    outputs = jax.jit(partial(getattr(mg, record.name), **options))(**arrays)
    tensors = {name: arguments[name].cuda() for name in arrays}
    in_torch = getattr(merganser.torch, record.name)(**tensors, **options)
    for got, wanted in zip(to_torch(outputs), in_torch, strict=True):
        assert torch.equal(got, wanted.cpu().float())


def test_outputs_vary_as_inputs_do_inside_shard_map():
    """Values are sharded, and everything else is shared."""
    arguments = kda.inputs(state=None)
    arrays, options = split(arguments, "cpu")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    values = jax.P(None, None, None, "x")

    def run(out_specs):
        def local(v):
            return mg.kda(**arrays | {"v": v}, **options)

        return jax.shard_map(local, mesh=mesh, in_specs=values, out_specs=out_specs)(arrays["v"])

    assert_close(to_torch(run(values)), kda.reference(**arguments), 0.01)
    with pytest.raises(ValueError, match="replicat"):
        run(jax.P())


def test_offers_what_pytorch_offers():
    assert mg.__all__ == merganser.torch.__all__
    for name in mg.__all__:
        ours, theirs = getattr(mg, name), getattr(merganser.torch, name)
        assert inspect.signature(ours) == inspect.signature(theirs)
        assert "frontend" not in inspect.signature(ours).parameters
        assert inspect.getdoc(ours)
        assert pickle.loads(pickle.dumps([ours, theirs])) == [ours, theirs]
