"""A limit on NumPy's BLAS threads, which busy-wait on the same cores as torch's threads."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


def limit_numpy_threads() -> AbstractContextManager[Any]:
    """Limit NumPy's linear algebra to one thread inside the `with` block."""
    return _get_blas_controller().limit(limits=1)


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
