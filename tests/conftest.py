import gc
import os
import shutil
import zlib
from collections import Counter
from contextlib import closing

# Several test processes share one machine.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch

from merganser import _native
from processes import Ranks

NO_GPU = not torch.cuda.is_available()
NO_NVCC = not (shutil.which("nvcc") and _native.build()["cuda"])


def pytest_addoption(parser):
    parser.addoption(
        "--family", action="append", help="leave out the tests of other operator families"
    )
    parser.addoption("--shard", help="as 0/8: only the first of eight parts of the tests")
    parser.addoption("--exhaustive", action="store_true", help="leave out no test as too slow")


def of_a_plain_run(items):
    places = Counter()
    for item in items:
        share = item.get_closest_marker("share")
        if share and not item.get_closest_marker("gpu"):
            name = item.callspec.params["record"].name
            places[item.function, name] += 1
            # Operators start at different places, so that their cases differ in kind.
            if (places[item.function, name] + zlib.crc32(name.encode())) % share.args[0]:
                continue
        if not item.get_closest_marker("exhaustive"):
            yield item


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        items[:] = list(of_a_plain_run(items))
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        record = parameters.get("record") or getattr(item.module, "RECORD", None)
        # The record in validation/ counts tests by family.
        item.user_properties.append(("family", record.family if record else "general"))
        if NO_NVCC and item.get_closest_marker("nvcc"):
            item.add_marker(pytest.mark.skip(reason="needs nvcc and a wheel with GPU kernels"))
        if NO_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("gpu") and record and len(_native.VARIANTS[record.name]) == 1:
            item.add_marker(pytest.mark.skip(reason="it has only the CPU variant"))
    if families := config.getoption("family"):
        items[:] = [x for x in items if dict(x.user_properties)["family"] in (*families, "general")]
    if shard := config.getoption("shard"):
        index, count = map(int, shard.split("/"))
        # Neighbours differ in their variant, and some variants are far slower.
        items[:] = [x for x in items if zlib.crc32(x.nodeid.encode()) % count == index]


@pytest.fixture(autouse=True)
def share_the_gpu():
    """Workers share a card, so none may keep what a large test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    with closing(Ranks(tmp_path_factory)) as processes:
        yield processes
