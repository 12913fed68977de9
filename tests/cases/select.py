from functools import partial

import torch

from cases.record import EVERY_GPU, Mistake, Record, Sample, changed, misaligned, transposed
from cases.rowwise import BF16, FP16, FP32, TOLERANCES, normal
from merganser.ops.select import ROUTE, ROUTE_BACKWARD, TOP_K, TOP_K_BACKWARD


def largest(x, k):
    """A stable sort has the same order: NaN first, and equal values by their index."""
    return x.detach().sort(descending=True, stable=True).indices[..., :k]


def top_k_reference(x, k, *, sorted=True, softmax=False):
    indices = largest(x, k)
    values = x.double().gather(-1, indices)
    return values.softmax(-1) if softmax else values, indices


def top_k_inputs(shape=(3, 4, 100), k=10, dtype=FP32, **options):
    return {"x": normal(shape, dtype, 0), "k": k, **options}


def top_k_sample(name, shape, k, dtype=FP32, *, change=None, small=True, **options):
    make = partial(top_k_inputs, shape, k, dtype, **options)
    tolerance = TOLERANCES[dtype] if options.get("softmax") else 0
    return Sample(name, changed(make, x=change) if change else make, tolerance, small)


def padded(x):
    """With NaN, which would win, before and after each row."""
    return torch.nn.functional.pad(x, (4, 8), value=torch.nan)[..., 4:-8]


def hundred_winners(x):
    return torch.zeros_like(x).scatter(-1, largest(x, 100), 1)


TOP_K_SAMPLES = [
    top_k_sample("router", (3, 4, 100), 10),
    *(
        top_k_sample(f"{n}_k{k}", (5, n), k, dtype, small=n in (1, 257, 1025))
        for n, k, dtype in [
            (1, 1, FP32),
            (7, 7, BF16),
            (255, 32, FP16),
            (256, 8, FP32),
            (256, 33, BF16),
            (257, 8, BF16),
            (512, 10, FP16),
            (513, 1, FP32),
            (896, 10, BF16),
            (1024, 32, FP32),
            (1025, 8, FP16),
            (4096, 128, BF16),
            (8191, 100, FP32),
            (8192, 4096, FP16),
            (8193, 4097, BF16),
            (20000, 20000, FP32),
            (50257, 50, BF16),
            (151936, 50, FP32),
            (262144, 2048, FP16),
            (100000, 60000, BF16),
        ]
    ),
    top_k_sample("many_rows", (2, 150, 3000), 40, BF16, small=False),
    top_k_sample("many_long_rows", (270, 32768), 2048, small=False),
    top_k_sample("cluster", (1, 50000), 20, BF16),
    top_k_sample("softmax", (7, 64), 6, BF16, softmax=True),
    top_k_sample("softmax_long", (3, 3000), 70, softmax=True),
    top_k_sample("softmax_of_thousands", (2, 9000), 5000, softmax=True, small=False),
    top_k_sample("hundred_winners", (2, 8320), 2048, change=hundred_winners),
    top_k_sample("one_row", (300,), 5),
    top_k_sample("k0", (3, 100), 0),
    top_k_sample("no_rows", (0, 100), 4),
    top_k_sample("no_columns", (3, 0), 0),
    top_k_sample("padded", (3, 2, 200), 8, change=padded),
    top_k_sample("padded_long", (2, 3, 2052), 50, BF16, change=padded),
    top_k_sample("misaligned", (3, 256), 8, FP16, change=misaligned),
    top_k_sample("misaligned_long", (3, 2048), 8, change=misaligned),
    top_k_sample("swapped_rows", (3, 4, 64), 4, change=transposed(0, 1)),
    top_k_sample("strided_columns", (6, 64), 4, change=transposed(0, 1)).outside(
        *EVERY_GPU, copied=True
    ),
]

TOP_K_MISTAKES = [
    Mistake("large_k", partial(top_k_inputs, k=2**40), "k: expected .* 100, got 1099511627776"),
    Mistake("negative_k", partial(top_k_inputs, k=-1), "k: expected a number from 0"),
    Mistake("float_k", partial(top_k_inputs, k=2.0), "k: expected int, got float", TypeError),
    Mistake("scalar", partial(top_k_inputs, ()), "x: expected at least one axis"),
    Mistake("integers", partial(top_k_inputs, dtype=torch.int32), "x: expected dtype"),
]


def top_k_backward_inputs(shape, k, dtype, softmax=False, stray=False):
    values, indices = top_k_reference(normal(shape, dtype, 0), k, softmax=softmax)
    if stray:
        indices[..., :2] = torch.tensor([-1, shape[-1]])
    return {
        "grad_values": normal(values.shape, dtype, 1),
        "indices": indices.int().contiguous(),
        "values": values.to(dtype) if softmax else None,
        "columns": shape[-1],
    }


def top_k_backward_reference(grad_values, indices, values, columns):
    grad = grad_values.double()
    if values is not None:
        grad = values * (grad - (grad * values).sum(-1, keepdim=True))
    with_margins = grad.new_zeros(*grad.shape[:-1], columns + 2)
    return (with_margins.scatter(-1, indices.long() + 1, grad)[..., 1:-1],)


TOP_K_BACKWARD_SAMPLES = [
    Sample(name, partial(top_k_backward_inputs, shape, k, dtype, **options), TOLERANCES[dtype])
    for name, shape, k, dtype, options in [
        ("router", (3, 3, 256), 8, BF16, {}),
        ("odd", (5, 4097), 33, FP16, {}),
        ("softmax", (2, 8196), 100, FP32, {"softmax": True}),
        ("all", (2, 9000), 9000, BF16, {"softmax": True}),
        ("stray_indices", (5, 64), 4, FP32, {"stray": True}),
        ("k0", (2, 9), 0, FP32, {}),
        ("no_rows", (0, 9), 2, FP32, {}),
    ]
]


def scores_of(logits, scoring):
    if scoring == "sqrt_softplus":
        return logits.double().exp().log1p().sqrt()
    return logits.double().softmax(-1) if scoring == "softmax" else logits.double().sigmoid()


def weights_of(logits, ids, scoring="softmax", renormalize=True, scale=1.0):
    weights = scores_of(logits, scoring).gather(-1, ids.long())
    return scale * (weights / (weights.sum(-1, keepdim=True) + 1e-20) if renormalize else weights)


def route_reference(logits, k, *, scoring="softmax", bias=None, groups=1, top_groups=1, **rest):
    if "table" in rest:
        ids = rest.pop("table")[rest.pop("token_ids").long()]
        return weights_of(logits, ids, scoring, **rest), ids
    merits = scores_of(logits, scoring) + (0 if bias is None else bias.double())
    merits = merits.unflatten(-1, (groups, merits.shape[-1] // groups))
    of_groups = merits.gather(-1, largest(merits, 2)).sum(-1)
    kept = torch.zeros_like(of_groups).scatter(-1, largest(of_groups, top_groups), 1)
    ids = largest(merits.where(kept[..., None] == 1, -torch.inf).flatten(-2), k)
    return weights_of(logits, ids, scoring, **rest), ids


def route_inputs(shape=(3, 4, 64), k=6, dtype=FP32, *, bias=None, **options):
    given = {"bias": normal(shape[-1:], bias, 1) / 16} if bias else {}
    return {"logits": normal(shape, dtype, 0), "k": k, **given, **options}


def table_inputs(shape=(4, 3, 64), k=6, dtype=FP32, **options):
    """Some rows name an expert twice."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(shape[-1], (20, k), generator=generator)
    token_ids = torch.randint(20, shape[:-1], generator=generator, dtype=torch.int32)
    return route_inputs(shape, k, dtype, table=table, token_ids=token_ids, **options)


DEEPSEEK = {"scoring": "sigmoid", "bias": FP32, "groups": 8, "top_groups": 4, "scale": 2.5}
ROUTERS = {
    "deepseek": partial(route_inputs, (3, 7, 256), 8, **DEEPSEEK),
    "qwen3_next": partial(route_inputs, (33, 512), 10, BF16),
    "kimi_k3": partial(route_inputs, (9, 896), 16, FP16, scoring="sigmoid", bias=BF16),
    "plain_softmax": partial(route_inputs, (9, 61), 4, renormalize=False, scale=0.5),
    "plain_sigmoid": partial(route_inputs, (9, 8), 2, scoring="sigmoid", renormalize=False),
    "biased_softmax": partial(route_inputs, (9, 1024), 40, bias=FP16),
    "odd_groups": partial(route_inputs, (9, 105), 7, groups=5, top_groups=2),
    "groups_of_one": partial(route_inputs, (9, 32), 3, bias=FP32, groups=32, top_groups=5),
    "every_expert": partial(route_inputs, (5, 130), 130, scoring="sigmoid"),
    "all_equal": changed(
        partial(route_inputs, (5, 256), 8, groups=8, top_groups=2), logits=torch.zeros_like
    ),
    "padded": changed(route_inputs, logits=padded),
    "misaligned": changed(partial(route_inputs, **DEEPSEEK), logits=misaligned, bias=misaligned),
    "deepseek_v4": partial(route_inputs, (9, 384), 6, BF16, scoring="sqrt_softplus", bias=FP32),
    "plain_root": partial(route_inputs, (9, 61), 4, scoring="sqrt_softplus", renormalize=False),
    "table": partial(table_inputs, scoring="sqrt_softplus", scale=1.5),
    "table_softmax": partial(table_inputs, (5, 70), 40, FP16, renormalize=False),
    "table_sigmoid": partial(table_inputs, (5, 8), 4, scoring="sigmoid"),
    "k0": partial(route_inputs, k=0),
    "no_tokens": partial(route_inputs, (0, 64)),
}


def route_mistake(name, message, **options):
    return Mistake(name, changed(route_inputs, **options), message)


ROUTE_MISTAKES = [
    route_mistake("large_k", "k: expected .* 64, got 65", k=65),
    route_mistake("scoring", "scoring: expected one of softmax, sigmoid", scoring="tanh"),
    route_mistake("bias_size", r"bias: expected shape .*\[64\], got \[9\]", bias=torch.ones(9)),
    route_mistake("groups", "groups: expected a divisor of the 64 experts, got 5", groups=5),
    route_mistake("no_groups", "groups: expected a divisor", groups=0),
    route_mistake("top_groups", "top_groups: expected a number from 1 to 1, got 2", top_groups=2),
    route_mistake("small_groups", "k: expected at most the 4 experts of top_groups", groups=16),
    route_mistake("scale", "scale: expected a finite number", scale=torch.inf),
    Mistake("no_ids", changed(table_inputs, token_ids=None), "token_ids: expected it exactly when"),
    Mistake("table_width", changed(table_inputs, k=5), r"table: expected shape \[V, k\]"),
    Mistake("table_bias", partial(table_inputs, bias=FP32), "bias: expected none beside a table"),
]


def route_backward_inputs(make):
    arguments = make()
    weights, ids = route_reference(**arguments)
    kept = {name: x for name, x in arguments.items() if name in ROUTE_BACKWARD.names}
    upstream = normal(weights.shape, FP32, 2)
    return kept | {
        "expert_ids": ids.int().contiguous(),
        "grad_weights": upstream,
        "repeats": "table" in arguments,
    }


def route_backward_reference(logits, expert_ids, grad_weights, repeats, **options):
    logits = logits.double().requires_grad_()
    weights = weights_of(logits, expert_ids, **options)
    return torch.autograd.grad(weights, logits, grad_weights.double())


RECORDS = [
    Record("moe", TOP_K, top_k_reference, TOP_K_SAMPLES, TOP_K_MISTAKES),
    Record("moe", TOP_K_BACKWARD, top_k_backward_reference, TOP_K_BACKWARD_SAMPLES, []),
    Record(
        "moe",
        ROUTE,
        route_reference,
        [Sample(name, make, TOLERANCES[FP32]) for name, make in ROUTERS.items()],
        ROUTE_MISTAKES,
        constants=("bias",),
    ),
    Record(
        "moe",
        ROUTE_BACKWARD,
        route_backward_reference,
        [
            Sample(name, partial(route_backward_inputs, make), TOLERANCES[make()["logits"].dtype])
            for name, make in ROUTERS.items()
        ],
        [],
    ),
]
