"""Processes that form a gloo group on the loopback interface, and last from test to test."""

import os
from concurrent.futures import ProcessPoolExecutor, wait
from datetime import timedelta
from multiprocessing import get_context

import pytest
import torch.distributed as dist

RANKS = 4


def _join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(minutes=2), world_size=RANKS, rank=rank
    )


def _call(function, *arguments):
    try:
        function(*arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(failure.msg) from failure


class Ranks:
    def __init__(self, folders):
        self._folders, self._processes = folders, []

    def run(self, function, *arguments):
        """Calls a module's function on every rank, and raises what the first to fail does."""
        if not self._processes:
            store = self._folders.mktemp("gloo") / "store"
            context = get_context("forkserver")
            context.set_forkserver_preload(["torch.distributed.tensor.debug"])  # It takes seconds.
            self._processes = [
                ProcessPoolExecutor(1, context, _join, (store, rank)) for rank in range(RANKS)
            ]
        calls = [process.submit(_call, function, *arguments) for process in self._processes]
        done, _ = wait(calls, return_when="FIRST_EXCEPTION")
        for call in done:
            if call.exception():
                self.close()  # The others may be waiting for it.
                raise call.exception()

    def close(self):
        for process in self._processes:
            for child in process._processes.values():
                child.kill()
            process.shutdown()
        self._processes = []
