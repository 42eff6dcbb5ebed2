"""The state that the parts of `Fit` share."""

from functools import cached_property
from typing import Any

from bqr._data.rows import Rows
from bqr._posterior.digest import Digest, digest_of
from bqr._posterior.posterior import Posterior
from bqr._posterior.record import Record


class FitBase:
    """The curves, and the record of how they were made."""

    def __init__(self, posterior: Posterior, record: Record) -> None:
        self._posterior, self._record = posterior, record

    @cached_property
    def _digest(self) -> Digest:
        return digest_of(self._posterior.design, self._record)

    def _rows(self, remedy: str) -> Rows:
        if self._record.rows is None:
            raise ValueError(f"This fit was saved without its training rows. {remedy}")
        return self._record.rows

    def _table(self, new: Any) -> Any:
        return self._rows("Pass the rows to use.").table if new is None else new
