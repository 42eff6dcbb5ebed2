"""Independent fits, run in turn or on an executor, with the same outcome either way."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import pandas as pd

from bqr._errors import BqrWarning, warn
from bqr._runtime import blas_threads, progress

Key = tuple[int, str]
"""The number of a replicate or a fold, and the name of a model."""


class Outcome(NamedTuple):
    """What a task returned, or else its error, with the warnings that it gave."""

    value: Any = None
    error: str | None = None
    warnings: tuple[str, ...] = ()


Outcomes = dict[Key, Outcome]


def run_tasks(
    tasks: Mapping[Key, Callable[[], Any]],
    executor: Executor | None,
    name: str,
    progressbar: bool,
    receive: Callable[[Key, Outcome], None],
) -> None:
    """Hand each task's outcome to `receive` as it ends. An interrupt cancels those that wait."""
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor; got {type(executor).__name__}. "
            f"For a Dask client, pass client.get_executor()."
        )
    futures: dict[Future, Key] = {}
    try:
        # This limit outlasts the tasks' own, so it covers all that run in this process's threads.
        with progress(len(tasks), name, progressbar) as tick, blas_threads(matrix_size=0):
            for key, task in tasks.items():
                if executor is None:
                    receive(key, _attempt(task))
                    tick("")
                    continue
                try:
                    futures[executor.submit(_attempt, task)] = key
                except BrokenExecutor as error:
                    receive(key, _failure(error))
            for future in as_completed(futures):
                # What is raised here is the executor's: a worker died, or a task would not pickle.
                try:
                    outcome = future.result()
                except Exception as error:
                    outcome = _failure(error)
                receive(futures.pop(future), outcome)
                tick("")
    finally:
        for future in futures:
            future.cancel()


def failure_table(outcomes: Outcomes, unit: str) -> pd.DataFrame:
    """List the fits that failed. `unit` names the numbers in the keys."""
    failed = [(*key, outcome.error) for key, outcome in outcomes.items() if outcome.error]
    return pd.DataFrame(failed, columns=[unit, "model", "error"])


def report_problems(
    outcomes: Outcomes, failures: pd.DataFrame, effect: str, *, usable: bool
) -> None:
    """Report all failures and warnings at once, since a worker's own never reach the user.

    `effect` says what the failures mean for the result. If that is not `usable`, this raises.
    """
    if len(failures):
        number, model, error = failures.iloc[0]
        count = f"{len(failures)} of {len(outcomes)} fits failed"
        first = f"The first was {model!r} on {failures.columns[0]} {number}, with {error}"
        if not usable:
            raise ValueError(f"{count}, which leaves nothing to score. {first}")
        warn(f"{count}, and are listed in .failures. {effect} {first}")
    given = [outcome.warnings for outcome in outcomes.values() if outcome.warnings]
    if given:
        counts = Counter(message for messages in given for message in messages)
        commonest = "".join(f"\n- {text} (×{times})" for text, times in counts.most_common(3))
        warn(f"{len(given)} of {len(outcomes)} fits gave warnings. Most often:{commonest}")


def _attempt(task: Callable[[], Any]) -> Outcome:
    """Run a task, and catch its error and its warnings."""
    with blas_threads(matrix_size=0), _WARNINGS.collecting() as caught:
        try:
            return Outcome(task(), None, tuple(dict.fromkeys(caught)))
        except Exception as error:
            return _failure(error)


def _failure(error: Exception) -> Outcome:
    return Outcome(error=f"{type(error).__name__}: {error}")


class _WarningsByThread:
    """Collects each thread's warnings for its own task, including those of other libraries.

    The handling of warnings belongs to the whole process, so the first thread to start changes it,
    and the last to end restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._settings = ExitStack()
        self._caught: dict[int, list[str]] = {}

    @contextmanager
    def collecting(self) -> Iterator[list[str]]:
        thread = threading.get_ident()
        with self._lock:
            if not self._caught:
                self._set_up()
            self._caught[thread] = []
        try:
            yield self._caught[thread]
        finally:
            with self._lock:
                del self._caught[thread]
                if not self._caught:
                    self._settings.close()

    def _set_up(self) -> None:
        self._settings.enter_context(warnings.catch_warnings())
        warnings.simplefilter("always", BqrWarning)
        show = warnings.showwarning

        def route(message: Warning | str, *details: Any, **more: Any) -> None:
            caught = self._caught.get(threading.get_ident())
            if caught is None:
                show(message, *details, **more)
            else:
                caught.append(str(message))

        warnings.showwarning = route


_WARNINGS = _WarningsByThread()
