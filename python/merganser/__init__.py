"""Precompiled CUDA kernels for language models.

The operators are in `merganser.torch` and `merganser.jax`, under the same names.
"""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from merganser._quantized_weight import QuantizedWeight
from merganser._warnings import GatherWarning
from merganser.bench.function import Benchmark, benchmark
from merganser.tuning import Tuning, autotune

__all__ = [
    "Benchmark",
    "GatherWarning",
    "QuantizedWeight",
    "Tuning",
    "__version__",
    "autotune",
    "benchmark",
    "install_prefix",
]

try:
    __version__ = version("merganser")
except PackageNotFoundError:  # The project's tools use what needs no library from the source tree.
    __version__ = "unbuilt"


def install_prefix() -> Path:
    """The folder with the C++ headers and libraries: give it to CMake as CMAKE_PREFIX_PATH.

    Example:
        >>> (merganser.install_prefix() / "include/merganser/merganser.h").exists()
        True

    See docs/architecture.md#the-wheel.
    """
    return Path(__file__).parent
