"""What a benchmark case is."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from merganser.bench.rounds import Timer

Outputs = tuple[torch.Tensor, ...]
Contender = Callable[[], Outputs]
Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """A case with its inputs made."""

    ours: Contender
    peers: dict[str, Callable[[], Contender]]
    """For each that is installed, a function that imports and sets it up."""
    expected: Outputs
    tolerance: float
    """The largest relative L2 error of any output that counts as right."""
    least_bytes: int
    """Each input read once, and each output written once."""
    flops: int = 0
    """Those of its matrix products, counted at the rate for 16-bit operands."""
    restore: Callable[[], object] = lambda: None
    """Puts back the inputs that a contender overwrites. It is not timed."""
    comparable: Callable[[Outputs], Outputs] = lambda outputs: outputs
    """From a contender's outputs to the form of `expected`, where right answers may differ."""
    timer: Callable[[Contender], Timer] | None = None
    """For contenders that PyTorch cannot time."""
    calls: int = 1
    """How many a contender makes. Times, bytes and FLOPs are those of one."""


@dataclass(frozen=True)
class Family:
    """The cases named `<name>/<shape>`."""

    name: str
    standard_shapes: tuple[str, ...]
    cpu_shapes: tuple[str, ...]
    """Those that run by default where there is no GPU."""
    parse: Callable[[str], Callable[[torch.device, str | None], Workload]]
    """From a shape to a function of the device and variant. Raises ValueError on a bad shape."""
    folder: str | None = None
    """The folder of src that has its kernels, if that is not its module's `FOLDER`."""

    def in_folder(self, folder: str) -> "Family":
        return replace(self, folder=folder)


def parse_sizes(shape: str, count: int, expected: str) -> tuple[int, ...]:
    """So many positive sizes with an "x" between them, or an error that says what is `expected`."""
    match = re.fullmatch("x".join([r"([1-9]\d*)"] * count), shape)
    if match is None:
        raise ValueError(f"expected {expected}")
    return tuple(map(int, match.groups()))


def sized_family(
    name: str, form: str, make: Callable[..., Workload], *shapes: str, on_cpu: str
) -> Family:
    """Of shapes in a `form` such as "<rows>x<columns>". `make` takes the device, the variant and
    then the sizes."""

    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        sizes = parse_sizes(shape, form.count("<"), form)
        return lambda device, implementation: make(device, implementation, *sizes)

    return Family(name, standard_shapes=shapes, cpu_shapes=(on_cpu,), parse=parse)


def or_invariant(family: Family) -> Family:
    """Its shapes may then end in "_invariant", and its workloads must take `batch_invariant`."""

    def parse(shape: str) -> Callable[[torch.device, str | None], Workload]:
        plain = shape.removesuffix("_invariant")
        make: Callable[..., Workload] = family.parse(plain)
        return partial(make, batch_invariant=plain != shape)

    return replace(family, parse=parse)


def normal(device: torch.device, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    """Seeded, in bfloat16."""
    generator = torch.Generator(device).manual_seed(0)
    return [
        torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        for shape in shapes
    ]


def step(function: Function, upstream: torch.Tensor | None, *inputs: torch.Tensor) -> Outputs:
    """The result, and with an upstream gradient those of the inputs."""
    if upstream is None:
        return (function(*inputs),)
    leaves = [x.detach().requires_grad_() for x in inputs]
    with torch.enable_grad():
        out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, upstream)


def against(
    plain: Function,
    ours: Function,
    *inputs: torch.Tensor,
    upstream: torch.Tensor | None = None,
    flops: int = 0,
    tolerance: float = 2**-8,
) -> Workload:
    """`plain` is the same function in PyTorch. It is the peer, and in float32 the reference."""
    run = partial(step, ours, upstream, *inputs)
    read = inputs if upstream is None else (*inputs, upstream)
    least_bytes = sum(x.nbytes for x in (*read, *run()))
    exact = None if upstream is None else upstream.float()
    return Workload(
        ours=run,
        peers={"torch": lambda: partial(step, plain, upstream, *inputs)},
        expected=step(plain, exact, *(x.float() for x in inputs)),
        tolerance=tolerance,
        least_bytes=least_bytes,
        flops=flops,
    )
