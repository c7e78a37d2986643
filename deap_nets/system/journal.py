"""An append-only file of JSON records, which survives a process that is killed while writing."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


class Journal:
    """One record on each line. Several processes may append at the same time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._read_offset = 0

    def append(self, record: Any, *, sync: bool) -> None:
        """Write a record. With `sync`, wait until it would also survive a power failure."""
        # The leading newline separates it from an incomplete line that a killed process left.
        with self.path.open("ab") as file:
            file.write(f"\n{json.dumps(record)}".encode())
            if sync:
                file.flush()
                os.fsync(file.fileno())

    def read_new_records(self) -> list[Any]:
        """Return the complete records that this object has not returned before."""
        records = []
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._read_offset)
            for line in file:
                with suppress(json.JSONDecodeError):
                    records.append(json.loads(line))
            self._read_offset = file.tell()
        return records

    def clear(self) -> None:
        """Delete all records."""
        self.path.unlink(missing_ok=True)
        self._read_offset = 0
