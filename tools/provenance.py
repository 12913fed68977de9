"""Stamps a built wheel with its PROVENANCE.json, and an sdist with its commit.

Run on a wheel, it says which families have changed since they ran on a GPU.
"""

import base64
import gzip
import hashlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import code_keys
import families

PACKAGE = "merganser/"
NAME = f"{PACKAGE}PROVENANCE.json"
_COMPILED_KEYS = f"{PACKAGE}share/code_keys.json"  # from cmake/provenance.cmake
_REVISION = "REVISION.json"  # in an sdist, which has no repository
_BUILD_PACKAGES = ("scikit-build-core", "apache-tvm-ffi", "jaxlib")


def revision(root: Path) -> dict[str, Any]:
    """The commit is None for a bare copy of the sources."""
    if (root / _REVISION).exists():
        return dict(json.loads((root / _REVISION).read_text()))

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()

    # A copy may lie inside some other repository.
    is_checkout = (root / ".git").exists() and shutil.which("git")
    commit = git("rev-parse", "--verify", "HEAD") if is_checkout else ""
    return {"commit": commit or None, "modified": bool(commit and git("status", "--porcelain"))}


def validation(wheel: Path) -> dict[str, Any]:
    with zipfile.ZipFile(wheel) as archive:
        keys: code_keys.Keys = json.loads(archive.read(_COMPILED_KEYS))
        modules = (x for x in archive.namelist() if x.endswith(".py") and "/share/" not in x)
        front_end = code_keys.front_end_key(map(archive.read, modules))
    for of_cards in keys.values():
        for of_card in of_cards.values():
            of_card["front_end"] = front_end
    records = families.records()
    status = {
        family: {
            r["card"]: families.status(r["families"].get(family), of_cards.get(r["generation"]))
            for r in records
        }
        for family, of_cards in keys.items()
    }
    return {"keys": keys, "status": status, "records": records}


def rewrite(wheel: Path, changes: dict[str, bytes]) -> None:
    """Replaces files of a wheel, and keeps its RECORD true."""
    with zipfile.ZipFile(wheel) as old:
        files = {info: changes.get(info.filename) or old.read(info) for info in old.infolist()}
    [record] = [info for info in files if info.filename.endswith(".dist-info/RECORD")]

    def line(info: zipfile.ZipInfo, data: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        fields = "," if info is record else f"sha256={digest},{len(data)}"
        return f"{info.filename},{fields}\n"

    files[record] = "".join(line(*file) for file in files.items() if not file[0].is_dir()).encode()
    with zipfile.ZipFile(wheel, "w") as new:
        for info, data in files.items():
            new.writestr(info, data)


def payload(wheel: Path) -> dict[str, str]:
    with zipfile.ZipFile(wheel) as archive:
        return {
            name.removeprefix(PACKAGE): hashlib.sha256(archive.read(name)).hexdigest()
            for name in sorted(archive.namelist())
            if name.startswith(PACKAGE) and name != NAME and not name.endswith("/")
        }


def read(wheel: Path) -> dict[str, Any]:
    with zipfile.ZipFile(wheel) as archive:
        return dict(json.loads(archive.read(NAME)))


def stamp_wheel(wheel: Path) -> None:
    built = read(wheel)  # from cmake/provenance.cmake
    built["toolchain"] = {tool: text for tool, text in built["toolchain"].items() if text}
    built["toolchain"] |= {package: version(package) for package in _BUILD_PACKAGES}
    whole = {"format": 1, **revision(families.ROOT), **built}
    whole |= {"payload": payload(wheel), "validation": validation(wheel)}
    rewrite(wheel, {NAME: json.dumps(whole, indent=1).encode() + b"\n"})


def stamp_sdist(sdist: Path) -> None:
    data = json.dumps(revision(families.ROOT)).encode() + b"\n"
    contents = io.BytesIO(gzip.decompress(sdist.read_bytes()))
    with tarfile.open(fileobj=contents, mode="a") as archive:
        first = archive.getmembers()[0]
        info = tarfile.TarInfo(f"{first.name.partition('/')[0]}/{_REVISION}")
        info.size, info.mtime = len(data), first.mtime
        archive.addfile(info, io.BytesIO(data))
    sdist.write_bytes(gzip.compress(contents.getvalue(), mtime=0))


if __name__ == "__main__":
    for family, cards in read(Path(sys.argv[1]))["validation"]["status"].items():
        for card, status in (cards or {"any card": "never ran"}).items():
            print(f"{family} on {card}: {status}")
