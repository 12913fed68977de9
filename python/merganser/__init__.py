"""Precompiled CUDA kernels for language models.

The operators are in `merganser.torch` and `merganser.jax`, under the same names.
"""

from importlib.metadata import version
from pathlib import Path

__all__ = ["__version__", "install_prefix"]

__version__ = version("merganser")


def install_prefix() -> Path:
    """The folder with the C++ headers and libraries: give it to CMake as CMAKE_PREFIX_PATH."""
    return Path(__file__).parent
