"""Small versioned JSON files that outlive the process."""

import hashlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import orjson
import platformdirs
from pydantic import BaseModel

APP_NAME = "llama-gateway"
Record = TypeVar("Record", bound=BaseModel)
log = logging.getLogger(__name__)


def cache_dir() -> Path:
    return platformdirs.user_cache_path(APP_NAME, appauthor=False)


def fingerprint(*parts: object) -> str:
    """Returns a short stable name for JSON-like values."""
    encoded = orjson.dumps(parts, default=str, option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(encoded).hexdigest()[:16]


def file_identity(path: Path) -> str:
    """Changes when the file is replaced, without reading it."""
    stat = path.stat()
    return fingerprint(path.resolve(), stat.st_size, stat.st_mtime_ns)


def write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file's content in one step.

    Readers see the old file or the new one, which only its owner can read.
    """
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _replace(Path(partial), path, data)
    finally:
        Path(partial).unlink(missing_ok=True)


def _replace(partial: Path, path: Path, data: bytes) -> None:
    """Moves a finished file to its place.

    Windows refuses to replace a file that a reader has open, but lets it be written.
    """
    try:
        once_released(lambda: partial.replace(path), seconds=0.5)
    except PermissionError:
        if sys.platform != "win32":
            raise
        path.write_bytes(data)


def once_released(change: Callable[[], object], seconds: float) -> None:
    """Changes a file. On Windows, it waits so long for other programs to close that file."""
    deadline = time.monotonic() + (seconds if sys.platform == "win32" else 0)
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.05)
    change()


def change_time_ns(facts: os.stat_result) -> int:
    """Returns when a file last changed. On Windows, `st_ctime` is when it was first made."""
    return facts.st_mtime_ns if sys.platform == "win32" else facts.st_ctime_ns


def read_record(path: Path, shape: type[Record]) -> Record | None:
    """Returns the stored record, or None. A damaged file is set aside."""
    try:
        return shape.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        log.warning("Cannot read %s: %s", path, error.strerror)
    except ValueError:
        aside = path.with_suffix(".damaged")
        log.warning("%s is damaged. It was set aside as %s.", path, aside.name)
        with suppress(OSError):
            path.replace(aside)
    return None


def write_record(path: Path, record: BaseModel) -> None:
    """Stores a record. It can be learned again, so a full disk does not stop the gateway."""
    try:
        write_atomically(path, record.model_dump_json(indent=1).encode())
    except OSError as error:
        log.warning("Cannot write %s: %s. Check `state_dir`.", path, error.strerror)
