"""A part of a fit that is computed when it is first needed."""

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Lazy(Generic[Value]):
    """Calls `make` once. Pickling does so too, so that the rows behind it need not travel."""

    def __init__(self, make: Callable[[], Value] | None, value: Any = None) -> None:
        self._make, self._value, self._lock = make, value, threading.Lock()

    def get(self) -> Value:
        """Return the value."""
        with self._lock:
            if self._make is not None:
                self._value, self._make = self._make(), None
        return self._value

    def __reduce__(self) -> tuple:
        return type(self), (None, self.get())
