"""Checks the repeats and offsets of sequences, as far as they are concrete."""

from typing import Any

import jax
import numpy as np

from jaxops import _checks


class Counts:
    def __init__(self, repeats: Any, offsets: Any, rows: int | None) -> None:
        """`rows` is the length of x, if there is one."""
        repeats, self._repeats = _vector("repeats", repeats)
        self.arrays = [repeats]
        self._lengths = None
        if offsets is None:
            _checks.shaped("repeats", repeats, (rows or 0,), "one for each row of x")
            return
        offsets, known = _vector("offsets", offsets)
        self.arrays.append(
            _checks.shaped("offsets", offsets, (repeats.shape[0] + 1,), "one more than repeats")
        )
        if known is None:
            return
        self._lengths = known[1:] - known[:-1]
        if len(self._lengths) and self._lengths[fall := self._lengths.argmin()] < 0:
            raise ValueError(
                f"offsets must not decrease, got {known[fall]} and then {known[fall + 1]}"
            )
        if rows is not None and known[-1] > rows:
            raise ValueError(
                f"offsets must lie within the {rows} rows of x, got {known[0]} to {known[-1]}"
            )

    def total_sequences(self) -> int | None:
        return None if self._repeats is None else int(self._repeats.sum())

    def total_rows(self) -> int | None:
        if len(self.arrays) == 1:
            return self.total_sequences()
        if self._repeats is None or self._lengths is None:
            return None
        # The lengths add up to less than 2^31, so this cannot overflow.
        return int(self._repeats.dot(self._lengths))


def static_total(name: str, given: Any, known: int | None) -> int:
    if given is None and known is None:
        raise ValueError(f"{name} must be given when the counts are traced, got None")
    total = _checks.static_int(name, known if given is None else given, 0, 2**48)
    if known is not None and known > total:
        raise ValueError(f"{name} must be at least {known}, the total of the counts, got {total}")
    return total


def _vector(name: str, value: Any) -> tuple[Any, np.ndarray | None]:
    """The counts as given, and as int64 if they are concrete."""
    if isinstance(value, (list, tuple)) and all(isinstance(n, (int, np.integer)) for n in value):
        value = np.array(value, np.int64)
    value = _checks.array(name, value)
    if getattr(value, "ndim", 0) != 1:
        raise ValueError(f"{name} must be a vector, got shape {np.shape(value)}")
    if value.dtype not in _checks.INTEGERS:
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    if isinstance(value, jax.core.Tracer):
        return value, None
    known = np.asarray(value)
    # On a few counts, argmin is several times as fast as min.
    if known.size and (lowest := known[known.argmin()]) < 0:
        raise ValueError(f"{name} must not be negative, got {lowest}")
    if known.size and known.dtype != np.int32:
        _checks.indexable(f"each of {name}", int(known[known.argmax()]))
    return value, known.astype(np.int64)
