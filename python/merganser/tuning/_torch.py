"""Undoes what a PyTorch function does to tensors that were there before it."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Batch normalisation writes these, though its schemas do not say so.
_UNDECLARED_WRITES = ("running_mean", "running_var")


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    dense = [x for x in _tensors_in(tree) if x.layout == torch.strided and not x.is_meta]
    return {x.untyped_storage()._cdata: x.untyped_storage() for x in dense}


def _written_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = function._schema.arguments if hasattr(function, "_schema") else ()
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return [
        given.get(each.name)
        for each in parameters
        if (each.alias_info and each.alias_info.is_write) or each.name in _UNDECLARED_WRITES
    ]


class _Journal(TorchDispatchMode):
    """Sees each operation, so it also finds the tensors of closures, modules and optimisers."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._new: set[int] = set()
        self._contents: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._generators: list[tuple[torch.Generator, torch.Tensor]] = []
        # `zero_grad` drops a gradient without any operation, and so does a first step make a state.
        living = gc.get_objects()
        self._note_gradients(x for x in living if issubclass(type(x), torch.Tensor))
        self._states = [
            (x.state, {parameter: copy(state) for parameter, state in x.state.items()})
            for x in living
            if issubclass(type(x), torch.optim.Optimizer) and "state" in vars(x)
        ]

    def _note_gradients(self, tensors: Iterable[torch.Tensor]) -> None:
        for x in tensors:
            if ((x.is_leaf and x.requires_grad) or x.retains_grad) and id(x) not in self._gradients:
                old = x.grad
                if old is not None and old.layout != torch.strided:
                    old = old.clone()  # It has no storage to put back.
                self._gradients[id(x)] = x, old

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        self._note_gradients(_tensors_in((args, kwargs)))
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # The subclass comes back with the plain tensors inside it.
        for key, storage in _storages_in(_written_by(function, args, kwargs)).items():
            if key not in self._new and key not in self._contents:
                self._contents[key] = storage, torch.UntypedStorage(len(storage)).copy_(storage)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Generator):
                self._generators.append((value, value.get_state()))
        results = function(*args, **kwargs)
        self._new |= _storages_in(results).keys() - _storages_in((args, kwargs)).keys()
        return results

    def undo(self) -> None:
        for storage, contents in self._contents.values():
            if len(storage) >= len(contents):
                storage[: len(contents)].copy_(contents)
        for x, gradient in self._gradients.values():
            if x.grad is not gradient:
                x.grad = gradient
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        for states, before in self._states:
            states.clear()
            states.update(before)


@contextmanager
def undone_afterwards() -> Iterator[None]:
    journal = _Journal()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        # Compiled code would write without the journal's knowledge.
        with torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"), journal:
            yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The function may have used streams of its own.
        journal.undo()
