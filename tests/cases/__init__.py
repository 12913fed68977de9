from functools import cache

import pytest

from cases import kda

RECORDS = [kda.RECORD]


def _parameters(select):
    return [
        pytest.param(record, item, id=f"{record.name}-{item.name}")
        for record in RECORDS
        for item in select(record)
    ]


SMALL_SAMPLES = _parameters(lambda record: [sample for sample in record.samples if sample.small])
FIRST_SAMPLES = _parameters(lambda record: record.samples[:1])
MISTAKES = _parameters(lambda record: record.mistakes)


@cache
def _expected(reference, sample):
    return reference(**sample.make())


def expected(record, sample):
    return _expected(record.reference, sample)
