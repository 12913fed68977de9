"""Joins the records in `cases` to pytest."""

import pytest

from cases import PUBLIC, direct
from cases.direct import Guarded, device_of, may_refuse_anything, with_defaults
from merganser import _native

__all__ = ["Guarded", "with_defaults"]


def _parameters(choose):
    return [
        pytest.param(record, item, id=f"{record.name}-{item.name}")
        for record in PUBLIC
        for item in choose(record)
    ]


SMALL_SAMPLES = _parameters(lambda record: [sample for sample in record.samples if sample.small])
FIRST_SAMPLES = _parameters(lambda record: record.samples[:1])
# Without the operators that take nothing but indices.
FIRST_FLOATING_SAMPLES = _parameters(lambda record: [] if record.integral else record.samples[:1])
DIFFERENTIABLE_SAMPLES = _parameters(
    lambda record: [
        s for s in record.samples if s.small and s.differentiable and record.operator.gradient
    ]
)
MISTAKES = _parameters(lambda record: record.mistakes)


def variants(record):
    """Parameters for a test that runs each variant."""
    return [
        pytest.param(name, marks=[] if name == "cpu" else [pytest.mark.gpu])
        for name in _native.VARIANTS[record.name]
    ]


def variant_for_other_hardware(record, device):
    variant = next(iter(_native.VARIANTS[record.name])) if device == "cpu" else "cpu"
    if device_of(variant) == device:
        pytest.skip("it has only the CPU variant")
    return variant


def refusal_of_hardware(record, variant):
    """Why this machine, or this build, cannot run the variant on anything."""
    device = _native.devices()[0 if variant == "cpu" else 1]
    return device.refusals.get(f"{record.name}.{variant}")


def need_hardware(record, variant):
    if refusal := refusal_of_hardware(record, variant):
        pytest.skip(f"{variant} {refusal}")


def no_variant_takes(record, sample, device):
    """Whether a public function must refuse the sample on this machine."""
    return not sample.copied and all(
        variant in sample.refused_by
        or may_refuse_anything(record, variant)
        or refusal_of_hardware(record, variant)
        for variant in _native.VARIANTS[record.name]
        if device_of(variant) == device
    )


def assert_refused(run):
    with pytest.raises(NotImplementedError, match="no variant can run this"):
        run()


class Call(direct.Call):
    """Skips the test if the variant's hardware is absent. A refusal of the arguments raises."""

    def __init__(self, record, variant, arguments):
        need_hardware(record, variant)
        try:
            super().__init__(record, variant, arguments)
        except NotImplementedError as refusal:
            if not may_refuse_anything(record, variant):
                raise
            pytest.skip(str(refusal))
