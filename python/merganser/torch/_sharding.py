"""Runs an operator on each device's part of DTensors, by its `splits`."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from merganser.ops.spec import Arguments, Frontend, Operator
from merganser.ops.splits import Way, plan, warn_of_gather, ways_to_split

# Before, the gradient of a partial sum was left unsummed if that was partial too.
_TRAINS_PARTIAL_SUMS = torch.__version__ >= "2.11"


def _placement(way: Way | None, name: str, otherwise: Placement) -> Placement:
    if way is None:
        return Replicate()
    return Shard(way.axes[name]) if name in way.axes else otherwise


def _contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return tuple(strides[: len(shape)])


def _sharded_axes(operator: Operator, tensors: dict[str, DTensor], over: int) -> dict[str, int]:
    axes = {}
    for name, x in tensors.items():
        placement = x.placements[over]
        if isinstance(placement, Shard):
            axes[name] = placement.dim
        elif not (placement.is_replicate() or placement.is_partial()):
            warn_of_gather(operator.name, name, "it is sharded in strides")
    return axes


def _moved(x: DTensor, placements: tuple[Placement, ...]) -> DTensor:
    if x.dtype != torch.float8_e4m3fn:
        return x.redistribute(placements=placements)
    as_bytes: Any = x.view(torch.uint8)  # Gloo takes no float8.
    moved: DTensor = as_bytes.redistribute(placements=placements).view(x.dtype)
    return moved


def run(frontend: Frontend[Any], operator: Operator, call: Arguments) -> list[torch.Tensor]:
    """A plain tensor among DTensors counts as replicated."""
    given = {name: x for name, x in call.items() if isinstance(x, torch.Tensor)}
    mesh = next(x for x in given.values() if isinstance(x, DTensor)).device_mesh
    tensors: dict[str, DTensor] = {}
    for name, x in given.items():
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, mesh, [Replicate()] * mesh.ndim)
        elif x.device_mesh != mesh:
            raise ValueError(f"[{operator.name}] {name}: expected {mesh}, got {x.device_mesh}")
        tensors[name] = x

    # What a forward pass saves stays with its part.
    public = {**call, "wanted": ""} if operator.selective and operator.gradient else call
    sizes = [(mesh.size(i), _sharded_axes(operator, tensors, i)) for i in range(mesh.ndim)]
    ways = plan(operator, ways_to_split(operator, public), sizes, uneven=True)

    parts = {}
    for name, x in tensors.items():
        placements = tuple(_placement(way, name, Replicate()) for way in ways)
        if x.placements != placements:
            if name in operator.updated and not (operator.gradient and x.requires_grad):
                raise ValueError(
                    f"[{operator.name}] {name}: it is updated in place, so expected placements "
                    f"{placements}, got {x.placements}"
                )
            x = _moved(x, placements)
        parts[name] = x.to_local(grad_placements=[_placement(w, name, Partial()) for w in ways])

    outputs = operator.outputs(public)
    results = []
    for (name, output), part in zip(
        outputs.items(), frontend.call(operator, **{**call, **parts}), strict=False
    ):
        shape = torch.Size(output.shape)
        placements = tuple(
            _placement(way, name, Partial() if way and name in way.summed else Replicate())
            for way in ways
        )
        if shape and part.requires_grad and Partial() in placements and not _TRAINS_PARTIAL_SUMS:
            raise NotImplementedError(
                f"[{operator.name}] training with the summed axis sharded needs PyTorch 2.11"
            )
        result = DTensor.from_local(
            part, mesh, placements, shape=shape, stride=_contiguous_strides(shape)
        )
        # A loss is whole on every device, or `item` would give one term of it.
        results.append(result if shape else result.redistribute(mesh, [Replicate()] * mesh.ndim))
    return [*results, *(given[name] for name in operator.updated)]
