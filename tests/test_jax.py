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
from cases import (
    assert_right_gradients,
    cross_entropy,
    differentiable,
    kda,
    public_function,
    public_results,
)
from cases.record import assert_close
from harness import (
    DIFFERENTIABLE_SAMPLES,
    FIRST_FLOATING_SAMPLES,
    FIRST_SAMPLES,
    MISTAKES,
    SMALL_SAMPLES,
    assert_refused,
    no_variant_takes,
    variant_for_other_hardware,
)
from in_jax import split, to_torch

public = partial(public_function, mg)
each_operator = pytest.mark.parametrize(("record", "sample"), FIRST_SAMPLES)
each_floating_operator = pytest.mark.parametrize(("record", "sample"), FIRST_FLOATING_SAMPLES)


@pytest.mark.share(4)
@pytest.mark.parametrize(("record", "sample"), SMALL_SAMPLES)
def test_matches_float64_under_jit(record, sample, device):
    arrays, options = split(sample.make(), device)
    run = partial(jax.jit(partial(public(record), **options)), **arrays)
    if no_variant_takes(record, sample, device):
        assert_refused(run)
        return
    assert_close(to_torch(run()), public_results(record, sample), sample.tolerance)


@each_operator
@pytest.mark.parametrize("jit_disabled", [False, True])
def test_runs_eagerly(record, sample, device, jit_disabled):
    arrays, options = split(sample.make(), device)
    with jax.disable_jit(jit_disabled):
        outputs = public(record)(**arrays, **options)
    assert all(x.devices() == {jax.devices(device)[0]} for x in outputs)
    assert_close(to_torch(outputs), public_results(record, sample), sample.tolerance)


@pytest.mark.parametrize(("record", "mistake"), MISTAKES)
def test_names_the_mistake_while_tracing(record, mistake):
    arrays, options = split(mistake.make(), "cpu")
    with pytest.raises(mistake.error, match=rf"^\[{record.name}\] {mistake.message}"):
        jax.eval_shape(partial(public(record), **options), **arrays)


@each_operator
def test_a_variant_for_other_hardware_says_why(record, sample, device):
    arrays, options = split(sample.make(), device)
    variant = variant_for_other_hardware(record, device)
    with pytest.raises(NotImplementedError, match=f"implementation: {variant} needs tensors on"):
        public(record)(**arrays, **options, implementation=variant)


@pytest.mark.gpu
@each_operator
def test_gives_the_bits_that_pytorch_gives(record, sample):
    arguments = sample.make()
    arrays, options = split(arguments, "cuda")
    outputs = jax.jit(partial(public(record), **options))(**arrays)
    tensors = {name: arguments[name].cuda() for name in arrays}
    in_torch = public_function(merganser.torch, record)(**tensors, **options)
    for got, wanted in zip(to_torch(outputs), in_torch, strict=True):
        assert torch.equal(got, wanted.cpu().float())


@pytest.mark.share(4)
@pytest.mark.parametrize(("record", "sample"), DIFFERENTIABLE_SAMPLES)
def test_gradients_match_float64(record, sample, device):
    arguments = sample.make()
    arrays, options = split(arguments, device)
    leaves = {name: arrays[name] for name in differentiable(record, arguments)}
    run = partial(jax.vjp, lambda given: public(record)(**arrays | given, **options), leaves)
    if no_variant_takes(record, sample, device):
        assert_refused(run)
        return
    outputs, pull_back = run()
    random = np.random.default_rng(0)
    upstream = tuple(np.asarray(random.normal(size=x.shape)).astype(x.dtype) for x in outputs)
    [gradients] = pull_back(upstream)
    in_order = to_torch([gradients[name] for name in leaves])
    assert_right_gradients(record, sample, to_torch(upstream), in_order)


@each_floating_operator
def test_a_missing_derivative_is_named(record, sample):
    arrays, options = split(sample.make(), "cpu")
    name, first = next(iter(arrays.items()))
    derivative = jax.grad(lambda x: (public(record)(**arrays | {name: x}, **options)[0] ** 2).sum())
    twice = record.operator.gradient is not None
    with pytest.raises(
        NotImplementedError, match="double backward" if twice else "no backward pass"
    ):
        (jax.grad(lambda x: derivative(x).sum()) if twice else derivative)(first)


@pytest.mark.share(2)
@each_floating_operator
@pytest.mark.parametrize("which", ["first", "all"])
def test_vmap_equals_a_loop(record, sample, device, which):
    arrays, options = split(sample.make(), device)
    names = list(arrays)[:1] if which == "first" else differentiable(record, sample.make())
    batch = {name: jnp.stack([arrays[name], arrays[name] / 2], axis=-1) for name in names}

    def forward(given):
        return public(record)(**arrays | given, **options)

    def with_gradients(given):
        return forward(given), jax.grad(lambda given: (forward(given)[0] ** 2).sum())(given)

    function = with_gradients if record.operator.gradient else forward
    mapped = jax.tree.leaves(jax.vmap(function, in_axes=-1)(batch))
    for i in range(2):
        looped = jax.tree.leaves(function({name: x[..., i] for name, x in batch.items()}))
        assert_close(to_torch([x[i] for x in mapped]), to_torch(looped), 1e-6)


@each_operator
def test_an_exported_program_runs_after_loading(record, sample, device):
    arrays, options = split(sample.make(), device)
    ours = [jax.export.DisabledSafetyCheck.custom_call("merganser")]
    function = jax.jit(partial(public(record), **options))
    exported = jax.export.export(function, platforms=[device], disabled_checks=ours)(**arrays)
    outputs = jax.export.deserialize(exported.serialize()).call(**arrays)
    assert_close(to_torch(outputs), public_results(record, sample), sample.tolerance)


def test_class_weights_have_no_gradient():
    arrays, options = split(cross_entropy.inputs(weight=torch.float32), "cpu")
    loss = partial(mg.cross_entropy, arrays["logits"], arrays["target"], **options)
    with pytest.raises(NotImplementedError, match="weight: it has no gradient"):
        jax.grad(lambda weight: loss(weight=weight))(arrays["weight"])


def test_a_gradient_of_the_residual_sum_alone(device):
    x = jax.device_put(np.linspace(1, 2, 24, dtype="float32").reshape(3, 8), jax.devices(device)[0])
    gradient = jax.grad(lambda x: mg.rms_norm(x, residual=x)[1].sum())(x)
    assert (gradient == 2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_loss_in_place_reuses_donated_logits_and_spares_others(dtype, device):
    arrays, _ = split(cross_entropy.inputs((64, 1001), dtype), device)
    logits, before = arrays["logits"], np.array(arrays["logits"])

    def step(in_place):
        loss = partial(mg.cross_entropy, target=arrays["target"], inplace_backward=in_place)
        return jax.value_and_grad(lambda x: 4 * loss(x))

    wanted = to_torch(step(False)(logits))
    assert_close(to_torch(step(True)(logits)), wanted, 1e-3)
    assert (np.array(logits) == before).all()
    donating = jax.jit(step(True), donate_argnums=0).lower(logits).compile()
    assert donating.memory_analysis().temp_size_in_bytes < logits.nbytes / 4
    assert_close(to_torch(donating(logits)), wanted, 1e-3)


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
