"""Joins the records in `cases` to pytest."""

from contextlib import contextmanager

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


@contextmanager
def skipped_if_refused(device):
    """The CPU tier takes everything, but a GPU may have no variant for a call."""
    try:
        yield
    except NotImplementedError as refusal:
        if device != "cuda" or "no variant can run this" not in str(refusal):
            raise
        pytest.skip(str(refusal))


class Call(direct.Call):
    """Skips the test if the variant refuses the arguments."""

    def __init__(self, record, variant, arguments):
        try:
            super().__init__(record, variant, arguments)
        except NotImplementedError as refusal:
            pytest.skip(str(refusal))
