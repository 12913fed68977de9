"""Joins the records in `cases` to pytest."""

import pytest

from cases import PUBLIC, direct
from cases.direct import Guarded, device_of, with_defaults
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


def run_unless_outside_limits(record, sample, device, run):
    """What `run` gives. None if every variant on the device refuses the sample, and so it did."""
    chosen_from = [
        variant
        for variant in _native.VARIANTS[record.name]
        if device_of(variant) == device
        and f"{record.name}.{variant}" not in _native.OPT_IN
        and not refusal_of_hardware(record, variant)
    ]
    if sample.copied or not set(chosen_from) <= set(sample.refused_by):
        return run()
    with pytest.raises(NotImplementedError, match="no variant can run this"):
        run()
    return None


class Call(direct.Call):
    """Skips the test if the variant's hardware is absent. A refusal of the arguments raises."""

    def __init__(self, record, variant, arguments):
        need_hardware(record, variant)
        super().__init__(record, variant, arguments)
