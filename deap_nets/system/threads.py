"""Share torch's cores among independent calls, for work that torch does not parallelise."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from deap_nets.system.devices import limit_torch_threads


@contextmanager
def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], is_enabled: bool
) -> Iterator[Iterator[Output]]:
    """Yield the lazy `map` of the items. If it `is_enabled`, calls run concurrently.

    There are as many threads as torch has, and they compute no gradients. Inside the block each
    torch operation uses one thread, since torch's other threads would busy-wait on the same cores.
    """
    thread_count = min(torch.get_num_threads(), len(items))
    if not is_enabled or thread_count == 1:
        yield map(function, items)
        return
    with (
        limit_torch_threads(1),
        ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,)) as pool,
    ):
        yield pool.map(torch.no_grad()(function), items, buffersize=2 * thread_count)
