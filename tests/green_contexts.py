"""Runs the operators in green contexts, and compares their results with the whole card's.

Usage: green_contexts.py DEVICE [MULTIPROCESSORS ...]. It is a program, so that a hang can be ended.
"""

import sys
from contextlib import contextmanager
from functools import partial

import torch

import merganser.torch as mg
from cases import PUBLIC, as_tuple, differentiable, public_function
from cases.record import assert_close, moved

TOLERANCE = 0.02


def with_gradients(function, trained, arguments):
    leaves = {name: arguments[name].detach().requires_grad_() for name in trained}
    results = [x for x in as_tuple(function(**arguments | leaves)) if x is not None]
    if not leaves:
        return results
    outputs = [x for x in results if x.requires_grad]
    upstream = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x) for x in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, allow_unused=True)
    return [*results, *(x for x in gradients if x is not None)]


def loss_in_place(logits, target):
    return mg.cross_entropy(logits.clone(), target, inplace_backward=True)


def wide_calls(device):
    """Those that take the largest clusters, or more blocks than a partition holds at once."""
    shrink = 1 if device == "cuda" else 64

    def normal(*shape):
        return torch.randn(shape, device=device).bfloat16()

    def call(function, trained, **arguments):
        return partial(with_gradients, function, trained, arguments)

    for rows, columns in ((4, 131072), (40, 70001), (3, 262144), (2, 600000)):
        x, weight = normal(rows, columns // shrink), normal(columns // shrink)
        target = torch.arange(rows, device=device)
        yield f"softmax/{columns}", call(mg.softmax, ["x"], x=x)
        for norm in (mg.rms_norm, mg.layer_norm):
            trained = ["x", "weight", "bias"]
            yield f"{norm.__name__}/{columns}", call(norm, trained, x=x, weight=weight, bias=weight)
        for loss in (mg.cross_entropy, loss_in_place):
            yield f"{loss.__name__}/{columns}", call(loss, ["logits"], logits=x, target=target)
        yield f"top_k/{columns}", call(mg.top_k, ["x"], x=x, k=50)
    for m, n, k in ((8, 256, 16384), (64, 1024, 8192), (4096, 4096, 512)):
        x, weight = normal(-(-m // shrink), k // shrink), normal(n // shrink, k // shrink)
        yield f"linear/{m}x{n}x{k}", call(mg.linear, ["x", "weight"], x=x, weight=weight)
    q, k, v = normal(3, 2, 2048 // shrink, 4, 128)
    yield "attention/long", call(mg.attention, "qkv", q=q, k=k, v=v, causal=True)
    beta = torch.rand(q.shape[:3], device=device)
    for rule, g in ((mg.kda, -0.1 * q.float().abs()), (mg.gated_delta_rule, -0.1 * beta)):
        inputs = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
        yield f"{rule.__name__}/long", call(rule, list(inputs), **inputs, l2norm=True)


def first_samples(device):
    for record in PUBLIC:
        sample = record.samples[0]
        arguments = moved(sample.make(), device)
        has_gradient = record.operator.gradient and sample.differentiable
        trained = differentiable(record, arguments) if has_gradient else ()
        yield record.name, partial(with_gradients, public_function(mg, record), trained, arguments)


@contextmanager
def current(green):
    green.set_context()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        green.pop_context()  # It fails if a call has made another context current.


def on_its_stream(green):
    return torch.cuda.stream(green.Stream())


def replayed(green, call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=green.Stream()):
        results = call()
    graph.replay()
    return results


def check(what, run, expected):
    print(what, flush=True)
    results = run()
    if results[0].is_cuda:
        torch.cuda.synchronize()
    assert_close(results, expected, TOLERANCE)


def main(device, *sizes):
    torch.manual_seed(0)
    calls = {
        name: (call, [x.detach().cpu() for x in call()])
        for name, call in (*wide_calls(device), *first_samples(device))
    }
    if not sizes:
        for name, (call, expected) in calls.items():
            check(name, call, expected)
    greens = {size: torch.cuda.GreenContext.create(int(size), 0) for size in sizes}
    for size, green in greens.items():
        for way in (current, on_its_stream):
            with way(green):
                for name, (call, expected) in calls.items():
                    check(f"{size}, {way.__name__}: {name}", call, expected)
        call, expected = calls["softmax/131072"]
        check(f"{size}, captured: softmax", partial(replayed, green, call), expected)
    print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
