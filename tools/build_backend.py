"""scikit-build-core, plus nvcc and CUTLASS from PyPI for a build that needs them and has none.
What it builds is stamped with its provenance.

Run as a script, it prints everything that a build needs.
"""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import provenance

# These must come from one release, or ptxas meets PTX that is newer than itself.
CUDA_WHEELS = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-runtime==13.0.96",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-nvtx==13.0.85",
]
CUOBJDUMP_WHEEL = "nvidia-cuda-cuobjdump==13.5.76"  # for tools/code_keys.py
CUTLASS_WHEEL = "nvidia-cutlass==4.2.0.0"


def builds_sm100(archs: str) -> bool:
    if archs == "native":
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        archs = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    return archs == "all" or re.search(r"\b10\.?\d\b", archs) is not None


def cuda_requirements() -> list[str]:
    archs = os.environ.get("MERGANSER_ARCHS", "all")
    if archs == "none" or (archs == "native" and not shutil.which("nvidia-smi")):
        return []
    has_nvcc = shutil.which("nvcc") or "CUDACXX" in os.environ
    wheels = [CUOBJDUMP_WHEEL, *(() if has_nvcc else CUDA_WHEELS)]
    if builds_sm100(archs) and not os.environ.get("MERGANSER_CUTLASS_DIR"):
        wheels.append(CUTLASS_WHEEL)
    return wheels


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*__getattr__("get_requires_for_build_wheel")(config_settings), *cuda_requirements()]


def build_wheel(wheel_directory: str, *arguments: Any, **options: Any) -> str:
    name: str = __getattr__("build_wheel")(wheel_directory, *arguments, **options)
    provenance.stamp_wheel(Path(wheel_directory) / name)
    return name


def build_sdist(sdist_directory: str, *arguments: Any, **options: Any) -> str:
    name: str = __getattr__("build_sdist")(sdist_directory, *arguments, **options)
    provenance.stamp_sdist(Path(sdist_directory) / name)
    return name


def __getattr__(hook: str) -> Any:
    from scikit_build_core import build

    return getattr(build, hook)


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    print(
        *project["build-system"]["requires"], "cmake>=3.30", "ninja", *cuda_requirements(), sep="\n"
    )
