"""Checks the repeats and offsets of sequences, as far as they are concrete."""

from typing import Any

import jax
import numpy as np

from jaxops import _checks


class Counts:
    def __init__(self, repeats: Any, offsets: Any, rows: int | None) -> None:
        """`rows` is the length of x, if there is one."""
        repeats = _vector("repeats", repeats)
        self.arrays = [repeats]
        self._repeats = _concrete(repeats)
        if self._repeats is not None and self._repeats.min(initial=0) < 0:
            raise ValueError(f"repeats must not be negative, got {self._repeats.min()}")

        if offsets is None:
            _checks.shaped("repeats", repeats, (rows or 0,), "one for each row of x")
            self._lengths: Any = 1
            return
        offsets = _vector("offsets", offsets)
        self.arrays.append(
            _checks.shaped("offsets", offsets, (repeats.shape[0] + 1,), "one more than repeats")
        )
        self._lengths = known = _concrete(offsets)
        if known is None:
            return
        if (falls := np.flatnonzero(known[1:] < known[:-1])).size:
            raise ValueError(
                f"offsets must not decrease, got {known[falls[0]]} and then {known[falls[0] + 1]}"
            )
        if known[0] < 0 or (rows is not None and known[-1] > rows):
            span = "not be negative" if rows is None else f"lie within the {rows} rows of x"
            raise ValueError(f"offsets must {span}, got {known[0]} to {known[-1]}")
        self._lengths = np.diff(known)

    def total_sequences(self) -> int | None:
        return None if self._repeats is None else _exact_dot(self._repeats, 1)

    def total_rows(self) -> int | None:
        if self._repeats is None or self._lengths is None:
            return None
        return _exact_dot(self._repeats, self._lengths)


def static_total(name: str, given: Any, known: int | None) -> int:
    if given is None and known is None:
        raise ValueError(f"{name} must be given when the counts are traced, got None")
    total = _checks.static_int(name, known if given is None else given, 0, 2**48)
    if known is not None and known > total:
        raise ValueError(f"{name} must be at least {known}, the total of the counts, got {total}")
    return total


def _vector(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple) and all(
        isinstance(count, int | np.integer) for count in value
    ):
        value = np.array(value, np.int64)
    value = _checks.array(name, value)
    if not hasattr(value, "dtype") or value.ndim != 1:
        raise ValueError(f"{name} must be a vector, got shape {np.shape(value)}")
    if value.dtype not in _checks.INTEGERS:
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    if not isinstance(value, jax.core.Tracer) and np.iinfo(value.dtype).max > _checks.INT32_MAX:
        _checks.indexable(f"each of {name}", int(np.asarray(value).max(initial=0)))
    return value


def _concrete(value: Any) -> np.ndarray | None:
    return None if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _exact_dot(repeats: np.ndarray, lengths: Any) -> int:
    estimate = (repeats * np.asarray(lengths, np.float64)).sum()
    if estimate < 2**53:
        return int(estimate)
    return int((repeats.astype(object) * np.asarray(lengths, object)).sum())
