"""Reading and decompressing a table's file, within the available memory."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from bs4 import UnicodeDammit

from deap_nets.errors import InputError
from deap_nets.system.memory import require_memory

WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = (".parquet", ".pq")
MEMORY_PER_BYTE = 10
MEMORY_PER_CELL = 40
_BLOCK_BYTES = 2**26


def read_text(path: Path) -> bytes:
    """Return the text of a plain or compressed file as UTF-8, with plain line ends."""
    _require_file_memory(path, path.stat().st_size * MEMORY_PER_BYTE)
    with _translate_read_errors(path):
        opener = _OPENERS.get(path.suffix.lower())
        raw = _decompress(path, opener) if opener else path.read_bytes()
    # A byte order mark takes precedence. Otherwise these encodings are tried in order.
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"])
    is_utf8 = decoded.original_encoding == "utf-8"  # this saves one copy of a large file
    text = decoded.markup if is_utf8 else (decoded.unicode_markup or "").encode()
    if not text or b"\0" in text or text.isspace():
        raise InputError(
            f"{path} is empty or is not text. Save the table as CSV in UTF-8, .xlsx or .parquet."
        )
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def read_workbook(path: Path) -> dict[str, bytes]:
    """Return each sheet that holds anything, as CSV."""
    with _translate_read_errors(path):
        with zipfile.ZipFile(path) as archive:
            _require_file_memory(
                path, sum(m.file_size for m in archive.infolist()) * MEMORY_PER_BYTE
            )
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    texts = {
        str(name): sheet.to_csv(header=False, index=False, lineterminator="\n").encode()
        for name, sheet in sheets.items()
        if not sheet.empty
    }
    if not texts:
        raise InputError(f"{path} is empty.")
    return texts


def read_parquet(path: Path) -> pd.DataFrame:
    """Return the file's content, once it is known to fit in memory."""
    from pyarrow import parquet

    with _translate_read_errors(path):
        metadata = parquet.read_metadata(path)
        _require_file_memory(path, metadata.num_rows * metadata.num_columns * MEMORY_PER_CELL)
        return pd.read_parquet(path)


def _decompress(path: Path, opener: Any) -> bytes:
    """Decompress in blocks, since the decompressed size is not known in advance."""
    blocks: list[bytes] = []
    with opener(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            blocks.append(block)
            _require_file_memory(path, sum(map(len, blocks)) * MEMORY_PER_BYTE)
    return b"".join(blocks)


@contextmanager
def _open_zipped(path: Path, _mode: str) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/")]
        names = [name for name in names if not Path(name).name.startswith(".")]  # macOS adds these
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack it, and name the table.")
        with archive.open(names[0]) as file:
            yield file


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _open_zipped,
}
# An XML parser raises SyntaxError, and zipfile a RuntimeError where it needs a password.
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, SyntaxError, RuntimeError)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError, PermissionError:
        raise
    except (*_READ_ERRORS, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is damaged, or is not a {path.suffix} file: {error}") from error


def _require_file_memory(path: Path, byte_count: int) -> None:
    require_memory(byte_count, f"Reading {path}", "Use fewer rows, or save the numbers as .npz.")
