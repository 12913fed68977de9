"""The contract of every variant of every operator."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import tvm_ffi

from cases import RECORDS, expected
from cases.direct import empty, may_refuse_anything, with_defaults
from cases.record import assert_close, assert_same_bits
from harness import Call, variants
from merganser import _native
from merganser.ops.shapes import described

each_record = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.name)


def each(select, gpu_only=False):
    return pytest.mark.parametrize(
        ("record", "sample", "variant"),
        [
            pytest.param(
                record,
                sample,
                *variant.values,
                id=f"{record.name}-{sample.name}-{variant.values[0]}",
                marks=variant.marks,
            )
            for record in RECORDS
            for sample in select(record.samples)
            for variant in variants(record)
            if (variant.marks or not gpu_only) and variant.values[0] not in sample.refused_by
        ],
    )


def first_and_big(samples):
    big = [sample for sample in samples if not sample.small]
    return [samples[0], *big[:: max(len(big) // 8, 1)]]


@pytest.mark.skipif(
    "90" not in _native.build()["architectures"], reason="needs a wheel with an H100's kernels"
)
@each_record
def test_a_variant_refuses_the_samples_that_name_it_and_no_others(record):
    """As it would on an H100, which runs every tier but sm100. No GPU is needed."""
    operator = record.operator
    names = {v for v in _native.VARIANTS[record.name] if not may_refuse_anything(record, v)}
    for sample in record.samples:
        arguments = with_defaults(record, sample.make())
        outputs = {name: empty(x, torch.empty) for name, x in operator.outputs(arguments).items()}
        refusals = {}
        for variant in names:
            values = operator.values(arguments | {"implementation": variant}, outputs)
            try:
                if variant == "cpu":
                    _native.select(record.name, tvm_ffi.device("cpu", 0), *values)
                else:
                    _native.select_for_capability(record.name, 90, *values)
            except NotImplementedError as refusal:
                refusals[variant] = refusal
        assert set(refusals) == names & set(sample.refused_by), (sample.name, refusals)


def described_calls(record):
    """Each small sample with a (dtype, shape) for a tensor, and those that no earlier one had."""
    seen = set()
    for sample in filter(lambda sample: sample.small, record.samples):
        arguments = with_defaults(record, sample.make())
        given = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
        tensors = {n: described(x) for n, x in (given | record.operator.outputs(arguments)).items()}
        yield arguments | tensors, {name: x for name, x in tensors.items() if name not in seen}
        seen |= {*tensors}


def check(record, call):
    _native.workspace_size(record.name, *record.operator.values(call, call))


@each_record
def test_a_dtype_of_one_byte_is_refused_where_it_is_not_taken(record):
    for call, tensors in described_calls(record):
        for (name, (taken, shape)), dtype in product(tensors.items(), ("uint8", "int8", "bool")):
            if dtype != taken and not (dtype == "uint8" and name in record.exponents):
                named = name.removesuffix("_q").removesuffix("_k")  # as in segment_ids
                message = rf"^\[{record.name}\] {named}\w*: expected dtype .*, got {dtype}$"
                with pytest.raises(ValueError, match=message):
                    check(record, call | {name: (dtype, shape)})


@each_record
def test_an_output_of_another_shape_is_refused(record):
    for call, tensors in described_calls(record):
        check(record, call)
        for name in tensors.keys() - set(record.operator.names):
            dtype, shape = tensors[name]
            for wrong in ((*shape, 1), (*shape[:-1], sum(shape[-1:]) + 1)):
                with pytest.raises(ValueError, match=rf"^\[{record.name}\] {name}: expected shape"):
                    check(record, call | {name: (dtype, wrong)})


@pytest.mark.sanitize
@each(lambda samples: [sample for sample in samples if sample.small], gpu_only=True)
def test_stays_within_its_memory(record, sample, variant):
    """One launch and no reference, for the sanitizers are slow."""
    call = Call(record, variant, sample.make())
    call.launch()
    assert all(buffer.intact() for buffer in call.buffers)


@each(list)
def test_matches_float64_and_repeats_its_bits(record, sample, variant):
    call = Call(record, variant, sample.make())
    inputs = [
        x
        for name, x in call.arguments.items()
        if torch.is_tensor(x) and name not in record.operator.updated
    ]
    before = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    outputs = call.run()
    names = record.operator.results(call.arguments)
    assert_close(
        record.comparable(dict(zip(names, outputs, strict=True))),
        expected(record, sample),
        record.tolerances(sample.tolerance, names),
    )
    assert_same_bits(call.run(), outputs)
    assert_same_bits([x.clone(memory_format=torch.contiguous_format) for x in inputs], before)


@each(first_and_big, gpu_only=True)
def test_graph_replay_gives_the_same_bits(record, sample, variant):
    call = Call(record, variant, sample.make())
    outputs = call.run()
    assert_same_bits(call.run(call.capture().replay), outputs)


@each(first_and_big, gpu_only=True)
def test_repeats_its_bits_beside_other_work(record, sample, variant):
    call = Call(record, variant, sample.make())
    outputs = call.run()
    busy = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    other = torch.cuda.Stream()
    differences = torch.zeros((), device="cuda", dtype=torch.int64)
    for _ in range(200):
        with torch.cuda.stream(other):
            (busy @ busy).sum()
        call.launch()
        for got, wanted in zip(call.outputs, outputs, strict=True):
            differences += (got != wanted).sum()
    torch.cuda.synchronize()
    assert differences == 0


@each(lambda samples: samples[:1])
def test_threads_with_their_own_streams_agree(record, sample, variant):
    calls = [Call(record, variant, sample.make()) for _ in range(4)]
    outputs = calls[0].run()

    def run(call):
        if call.device == "cpu":
            return call.run()
        with torch.cuda.stream(torch.cuda.Stream()):
            result = call.run()
            torch.cuda.current_stream().synchronize()
        return result

    if calls[0].device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        for result in pool.map(run, calls):
            assert_same_bits(result, outputs)
