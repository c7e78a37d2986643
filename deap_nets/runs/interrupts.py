"""Ctrl-C and SIGTERM during a run."""

import signal
import threading
from types import FrameType
from typing import Any, Self


class Interrupts:
    """Turns the first Ctrl-C or SIGTERM into a request, which the run honours between generations.

    A second one interrupts at once.
    """

    def __init__(self, signals: tuple[signal.Signals, ...]) -> None:
        self.signals = signals if threading.current_thread() is threading.main_thread() else ()
        self.received: signal.Signals | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        self._previous_handlers = {
            each: signal.signal(each, self._receive) for each in self.signals
        }
        return self

    def __exit__(self, *_error: object) -> None:
        for each, handler in self._previous_handlers.items():
            signal.signal(each, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, _frame: FrameType | None) -> None:
        is_second, self.received = self.received is not None, signal.Signals(number)
        if is_second:
            raise KeyboardInterrupt
