"""The norm and the rotation of q and k, and the append."""

from functools import partial

import torch

from cases import append, rotary
from cases.paged import E4M3
from cases.record import EVERY_GPU, Mistake, Record, Sample, changed, misaligned
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops.qk_rotary import ROTARY_EMBEDDING_APPEND, ROTARY_EMBEDDING_QK


def qk_reference(q, k, q_weight=None, k_weight=None, eps=1e-6, weight_offset=0.0, **angles):
    def result(x, weight):
        x = x.double()
        if weight is not None:
            x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
            x = x * (weight.double() + weight_offset)
        return rotary.reference(x, **angles)[0]

    return result(q, q_weight), result(k, k_weight)


def qk_inputs(shape=(2, 6, 4, 32), key_heads=2, dtype=BF16, norms="qk", rows=50, **options):
    rotated = options.pop("rotated", None)
    given = rotary.inputs(shape, dtype, rotated, rows, options.pop("table_dtype", FP32))
    heads = {"q": given.pop("x"), "k": normal((*shape[:2], key_heads, shape[3]), dtype, 1)}
    weights = {f"{name}_weight": normal(shape[3:], dtype, ord(name)) for name in norms}
    return heads | weights | given | options


def append_reference(v, k_cache, v_cache, slot_mapping, k_scale=1.0, v_scale=1.0, **arguments):
    q, k = qk_reference(**arguments)
    scales = {"k_scale": k_scale, "v_scale": v_scale, "slot_mapping": slot_mapping}
    return q, *append.append_reference(k.to(v.dtype), v, k_cache, v_cache, **scales)


def append_inputs(*sizes, values=None, cache_dtype=None, slots=None, **options):
    given = qk_inputs(*sizes, **options)
    k = given["k"]
    v = normal((*k.shape[:3], values or k.shape[3]), k.dtype, 2)
    pages, dtype = k.shape[0] * k.shape[1] // 4 + 2, cache_dtype or k.dtype
    caches = {
        f"{name}_cache": torch.ones(pages, 5, *x.shape[2:]).to(dtype)
        for name, x in (("k", k), ("v", v))
    }
    return given | caches | {"v": v, "slot_mapping": append.slots_for(k, pages * 5, slots)}


def samples(make):
    def sample(name, shape=(2, 6, 4, 32), key_heads=2, dtype=BF16, small=True, **options):
        made = partial(make, shape, key_heads, dtype, **options)
        return Sample(name, made, TOLERANCES[dtype], small)

    return [
        sample("plain", dtype=FP32),
        sample("no_norm", (1, 9, 3, 16), 1, FP16, norms="", rows=None),
        sample("qwen3_next", (3, 1, 5, 256), rotated=64, weight_offset=1.0, table_dtype=BF16),
        sample("trailing", (1, 3, 3, 80), norms="q", rotated=32, offset=48, interleaved=True),
        sample("no_tokens", (2, 0, 4, 32)),
        sample("odd_size", (1, 3, 2, 6)).outside(*EVERY_GPU),
        sample("widest", (1, 5, 64, 512), 1, small=False, rotated=64, offset=448),
        sample("many_tokens", (2, 2500, 3, 48), 3, small=False),
        Sample("misaligned", changed(make, k=misaligned), TOLERANCES[BF16]).outside(
            *EVERY_GPU, copied=True
        ),
    ]


def mistakes(make):
    return [
        Mistake("tokens", changed(make, k=lambda x: x[:, 1:]), "k: expected shape"),
        Mistake("weight", changed(make, q_weight=lambda x: x[1:]), "q_weight: expected shape"),
        Mistake("no_weight", partial(make, norms="", weight_offset=1.0), "weight_offset: expected"),
    ]


RECORDS = [
    Record(
        "attention",
        ROTARY_EMBEDDING_QK,
        qk_reference,
        samples(qk_inputs),
        mistakes(qk_inputs),
        constants=("cos", "sin"),
    ),
    Record(
        "attention",
        ROTARY_EMBEDDING_APPEND,
        append_reference,
        [
            *samples(append_inputs),
            Sample("shared_slots", partial(append_inputs, (2, 700, 2, 16), slots=90), 2**-8),
            Sample("joint_cache", partial(append.in_joint_cache, append_inputs), 2**-8),
            Sample(
                "e4m3",
                partial(
                    append_inputs,
                    values=48,
                    cache_dtype=E4M3,
                    k_scale=torch.tensor(0.3),
                    v_scale=2.0,
                ),
                2**-8,
                differentiable=False,
            ),
        ],
        [
            *mistakes(append_inputs),
            Mistake(
                "slots", changed(append_inputs, slot_mapping=torch.t), "slot_mapping: expected"
            ),
        ],
        constants=("cos", "sin"),
        lowered=append.with_device_scales,
    ),
]
