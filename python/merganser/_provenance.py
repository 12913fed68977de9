"""`merganser info --verify`: whether the installed files are those of the wheel."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

NAME = "PROVENANCE.json"
_FORMAT = 1


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _file_faults(prefix: Path, payload: dict[str, str]) -> Iterator[str]:
    present = {
        path.relative_to(prefix).as_posix()
        for path in prefix.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__" and path != prefix / NAME
    }
    for name in sorted(present | payload.keys()):
        if name not in present:
            yield f"{name} is missing"
        elif name not in payload:
            yield f"{name} is not from the wheel"
        elif _sha256(prefix / name) != payload[name]:
            yield f"{name} has changed"


def _library_faults(stated: dict[str, str]) -> Iterator[str]:
    from merganser import _native

    for key, value in _native.build().items():
        if stated.get(key, value) != value:
            yield f"{key}: the library has {value!r}, and {NAME} says {stated[key]!r}"


def _description(record: dict[str, Any]) -> Iterator[str]:
    commit = f"commit {record['commit']}" if record["commit"] else "sources with no known commit"
    changes = ", with uncommitted changes" if record["modified"] else ""
    gpus = ", ".join(f"sm_{arch}" for arch in record["architectures"]) or "no GPU"
    yield f"Merganser {record['version']}, from {commit}{changes}"
    yield f"Built for {record['processor']} and {gpus}"
    yield "With " + ", ".join(f"{tool} {text}" for tool, text in record["toolchain"].items())
    for family, cards in record["validation"]["status"].items():
        ran = "; ".join(f"on {card}: {status}" for card, status in cards.items())
        yield f"  {family} {ran or 'never ran on a GPU'}"


def verify(prefix: Path) -> int:
    """Prints what it finds, and returns 1 if something differs."""
    path = prefix / NAME
    try:
        record = json.loads(path.read_bytes())
        if record["format"] != _FORMAT:
            raise ValueError(f"expected format {_FORMAT}, got {record['format']!r}")
        lines, payload = list(_description(record)), dict(record["payload"])
        stated = {
            "version": record["version"],
            "compiler": record["toolchain"]["compiler"],
            "cuda": record["toolchain"].get("nvcc", ""),
            "architectures": ",".join(record["architectures"]),
        }
    except FileNotFoundError:
        raise ValueError(f"{path} is missing: this copy did not come from a whole wheel") from None
    except KeyError as key:
        raise ValueError(f"{path} is damaged: it has no {key}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None

    # A library that has changed may crash whatever loads it.
    faults = list(_file_faults(prefix, payload)) or list(_library_faults(stated))
    verdict = "NOT verified: install it again" if faults else f"Verified {len(payload)} files"
    print(*lines, *faults, verdict, sep="\n")
    return int(bool(faults))
