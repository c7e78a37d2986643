"""The cache directory, and atomic file writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Return the directory for downloaded data sets, pre-trained backbones and features."""
    override = os.environ.get("DEAP_NETS_DATA")
    return Path(override).expanduser() if override else platformdirs.user_cache_path("deap-nets")


@contextmanager
def attach_filename_to_errors(path: Path) -> Iterator[None]:
    """Add `path` to an `OSError` from the block that has no filename, as when the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` completely or not at all, even if the process is killed or the disk is full.

    The caller must hold the directory's lock. The temporary file has a fixed name, so that killed
    processes leave at most one behind.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with attach_filename_to_errors(path), temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
