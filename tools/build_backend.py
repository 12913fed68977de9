"""scikit-build-core, plus nvcc from PyPI on a machine that needs it and has none.

Run as a script, it prints everything that a build needs.
"""

import os
import shutil
import tomllib
from pathlib import Path
from typing import Any

# These must come from one release, or ptxas meets PTX that is newer than itself.
CUDA_WHEELS = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
]


def cuda_requirements() -> list[str]:
    archs = os.environ.get("MERGANSER_ARCHS", "all")
    cpu_only = archs == "none" or (archs == "native" and not shutil.which("nvidia-smi"))
    return [] if cpu_only or shutil.which("nvcc") or "CUDACXX" in os.environ else CUDA_WHEELS


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*__getattr__("get_requires_for_build_wheel")(config_settings), *cuda_requirements()]


def __getattr__(hook: str) -> Any:
    from scikit_build_core import build

    return getattr(build, hook)


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    print(
        *project["build-system"]["requires"], "cmake>=3.30", "ninja", *cuda_requirements(), sep="\n"
    )
