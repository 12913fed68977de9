"""A JAX function, as `merganser.benchmark` sees it."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from merganser.bench.rounds import FLUSH_BYTES, Timer
from merganser.bench.subject import Activity, timed


def arrays_in(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]


def _with_arrays(tree: Any, arrays: Iterable[Any]) -> Any:
    remaining = iter(arrays)
    return jax.tree.map(lambda x: next(remaining) if isinstance(x, jax.Array) else x, tree)


@jax.jit
def _merganser_marker(x: jax.Array) -> jax.Array:
    return x + 1


class Call:
    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> None:
        given = arguments, keywords
        self._originals = jax.block_until_ready(arrays_in(given))
        if isinstance(function, jax.stages.Wrapped | jax.stages.Compiled):
            self._function, self._given = function, given
        else:

            def of_arrays(*arrays: jax.Array) -> Any:
                arguments, keywords = _with_arrays(given, arrays)
                return function(*arguments, **keywords)

            self._function, self._given = jax.jit(of_arrays), (self._originals, {})

        self._devices = {device for x in self._originals for device in x.devices()}
        self.gpus = sum("cuda" in device.client.platform_version for device in self._devices)
        self.device = ", ".join(sorted(map(str, self._devices)))
        # A compiled function may donate its arguments, and the caller's must outlive it.
        self._donated = [self._function is function] * len(self._originals)
        self.restore()
        _, self.first_call_seconds = timed(self.call)
        self._donated = [x.is_deleted() for x in arrays_in(self._current)]
        self.restore()

    def restore(self) -> None:
        arrays = zip(self._originals, self._donated, strict=True)
        fresh = jax.block_until_ready([x.copy() if donated else x for x, donated in arrays])
        self._current = _with_arrays(self._given, fresh)

    def call(self) -> object:
        arguments, keywords = self._current
        return jax.block_until_ready(self._function(*arguments, **keywords))

    def peak_bytes(self) -> int | None:
        """XLA plans a program's memory when it compiles it."""
        compiled: Any = self._function
        if isinstance(compiled, jax.stages.Wrapped):
            compiled = compiled.lower(*self._current[0], **self._current[1]).compile()
        plan: Any = compiled.memory_analysis()
        if plan is None:
            return None
        each = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return int(each) * len(self._devices)

    def graph_timer(self) -> Timer:
        raise NotImplementedError("[benchmark] method: JAX cannot capture a graph; choose 'cupti'")

    def trace(self, rounds: int) -> Iterable[Activity]:
        [gpu] = self._devices
        flush, token = jnp.ones(FLUSH_BYTES // 4, "float32", device=gpu), jnp.ones(1, device=gpu)

        def run_round() -> None:
            self.restore()
            jax.block_until_ready((flush.sum(), _merganser_marker(token)))
            self.call()
            _merganser_marker(token).block_until_ready()

        run_round()  # compiles what the round adds
        options = jax.profiler.ProfileOptions()
        options.host_tracer_level = options.python_tracer_level = 0
        with tempfile.TemporaryDirectory() as folder:
            jax.profiler.start_trace(folder, profiler_options=options)
            try:
                for _ in range(rounds):
                    run_round()
            finally:
                jax.profiler.stop_trace()
            [path] = Path(folder).rglob("*.xplane.pb")
            profile = jax.profiler.ProfileData.from_file(str(path))
        return [
            Activity(
                event.start_ns / 1e9,
                event.end_ns / 1e9,
                any("merganser_marker" in str(value) for _, value in event.stats),
            )
            for plane in profile.planes
            if plane.name.startswith("/device:GPU")
            for line in plane.lines
            if line.name.startswith("Stream")  # The other lines sum these up.
            for event in line.events
        ]
