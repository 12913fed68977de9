"""Runs a function while the library holds its contests. See src/autotune/session.h."""

import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from merganser.tuning._table import Entry, Tuning


def autotune(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tuning:
    """Finds the fastest way to run each Merganser call that `function(*args, **kwargs)` makes.

    The function runs once, uncompiled, in PyTorch or JAX. To tune backward passes, let it take
    gradients. Each call's variants and tilings are timed on that call's own operands, and one whose
    result differs from the heuristics' own is dropped with a warning. Tensors that the function
    writes, and their `.grad`, are put back afterwards.

    Returns:
        An entry for each operator and shape class. Use it in a `with` block, or `save` it for
        MERGANSER_TUNING.

    Example:
        >>> a, b = torch.randn(2, 8, 8)
        >>> tuning = merganser.autotune(mg.gemm, a, b)  # The CPU leaves no choice, so it warns.
        >>> with tuning:
        ...     out = mg.gemm(a, b)

    See docs/tuning.md.
    """
    with ExitStack() as stack:
        if sys.modules.get("torch"):
            from merganser.tuning._torch import undone_afterwards

            stack.enter_context(undone_afterwards())
        found = contests(lambda: _run_to_the_end(function, args, kwargs), stacklevel=3)
    if not found:
        warnings.warn("autotune found no Merganser call that leaves it a choice", stacklevel=2)
    return found


def contests(run: Callable[[], object], stacklevel: int = 2) -> Tuning:
    """As `autotune`, for a function whose tensors are nobody's."""
    from merganser import _native

    _native.start_autotune()
    try:
        run()
    finally:
        records, notes = _native.finish_autotune()
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=stacklevel)
    return Tuning(_rounded(Entry(**record)) for record in records)


def _rounded(entry: Entry) -> Entry:
    if entry.microseconds is None or entry.untuned_microseconds is None:
        return entry
    return replace(
        entry,
        microseconds=round(entry.microseconds, 2),
        untuned_microseconds=round(entry.untuned_microseconds, 2),
    )


def _run_to_the_end(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    jax = sys.modules.get("jax")
    # Call by call, XLA captures no CUDA graph, and takes no donated array from its owner.
    with jax.disable_jit() if jax else nullcontext():
        results = function(*args, **kwargs)
    if jax and "merganser.jax" in sys.modules:
        jax.block_until_ready([results, *jax.live_arrays()])
