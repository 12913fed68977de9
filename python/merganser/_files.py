"""Writing a file that may already hold someone's work."""

import os
import shutil
import uuid
from pathlib import Path


def replace_text(path: str | os.PathLike[str], text: str) -> None:
    """In one step, so that no reader ever sees a part of it, and a full disk loses nothing."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path}: expected a file's name, got a folder's or a device's")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)
