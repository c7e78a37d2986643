"""Progress bars for terminals and notebooks."""

import sys
import threading
from typing import Any

from tqdm import tqdm


class _ProgressBar(tqdm):
    # tqdm's own lock is a semaphore, which a worker process would leak when it is terminated.
    _lock = threading.RLock()


def create_progress_bar(description: str, show: bool, **options: Any) -> tqdm:
    """Return a text bar on standard error. It is disabled if that is a file or a pipe."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return _ProgressBar(
        desc=description, disable=not (show and is_interactive), leave=False, **options
    )
