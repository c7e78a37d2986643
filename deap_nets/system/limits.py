"""The memory that is available to this process, including under a container's cgroup limit."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUP_FILE, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each controller: the files that hold its limit and its usage, and the keys in memory.stat of
# the caches that the kernel can reclaim. In cgroups version 2, the controller's name is empty.
_CONTROLLERS = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    "memory": (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def get_free_memory() -> int:
    """Return the bytes that are free on the machine or within a cgroup, whichever is less."""
    free_bytes = [psutil.virtual_memory().available]
    for controller, directory in _iterate_cgroups():
        limit, usage, caches = _CONTROLLERS[controller]
        with suppress(OSError, ValueError):  # without a limit, the file is absent or holds "max"
            unused = int((directory / limit).read_text()) - int((directory / usage).read_text())
            counts = map(str.split, (directory / "memory.stat").read_text().splitlines())
            free_bytes.append(unused + sum(int(size) for name, size in counts if name in caches))
    return max(0, min(free_bytes))


def _iterate_cgroups() -> Iterator[tuple[str, Path]]:
    """Yield this process's cgroups and their ancestors. A container sees its own as the root."""
    lines = CGROUP_FILE.read_text().splitlines() if CGROUP_FILE.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        group = PurePosixPath(path.lstrip("/"))
        for controller in _CONTROLLERS.keys() & controllers.split(","):
            for ancestor in (group, *group.parents):
                yield controller, CGROUP_ROOT / controller / ancestor
