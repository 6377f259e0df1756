"""Checks the repeats and offsets of sequences, as far as they are concrete."""

from typing import Any, NamedTuple

import numpy as np
from jax.core import Tracer

from jaxops import _checks, _native

_INT32, _SEQUENCES = np.dtype(np.int32), (list, tuple)


class Counts(NamedTuple):
    """The totals are None where they depend on traced counts."""

    arrays: tuple[Any, ...]
    total_sequences: int | None
    total_rows: int | None


def checked(repeats: Any, offsets: Any, rows: int | None) -> Counts:
    """`rows` is the length of x, if there is one."""
    repeats, times = _vector("repeats", repeats)
    if offsets is None:
        _checks.shaped("repeats", repeats, (rows or 0,), "one for each row of x")
        total = None if times is None else _native.cpu.total_counts(times, None)[0]
        return Counts((repeats,), total, total)

    offsets, starts = _vector("offsets", offsets)
    _checks.shaped("offsets", offsets, (repeats.shape[0] + 1,), "one more than repeats")
    sequences, total, last = _native.cpu.total_counts(times, starts)
    if starts is not None and rows is not None and last > rows:
        raise ValueError(f"offsets must lie within the {rows} rows of x, got {starts[0]} to {last}")
    if times is None:
        return Counts((repeats, offsets), None, None)
    return Counts((repeats, offsets), sequences, None if starts is None else total)


def static_total(name: str, given: Any, known: int | None) -> int:
    if given is None and known is None:
        raise ValueError(f"{name} must be given when the counts are traced, got None")
    total = _checks.static_int(name, known if given is None else given, 0, 2**48)
    if known is not None and known > total:
        raise ValueError(f"{name} must be at least {known}, the total of the counts, got {total}")
    return total


def _vector(name: str, value: Any) -> tuple[Any, np.ndarray | None]:
    """The counts as given, and as int32 if they are concrete."""
    if isinstance(value, _SEQUENCES) and all(isinstance(n, (int, np.integer)) for n in value):
        value = np.array(value, np.int64)
    value = _checks.array(name, value)
    if getattr(value, "ndim", 0) != 1:
        raise ValueError(f"{name} must be a vector, got shape {np.shape(value)}")
    is_int32 = value.dtype == _INT32
    if not (is_int32 or value.dtype in _checks.INTEGERS):
        raise TypeError(f"{name} must have an integer dtype, got {value.dtype}")
    if isinstance(value, Tracer):
        return value, None
    known = np.asarray(value)
    if not is_int32:
        if (lowest := known.min(initial=0)) < 0:
            raise ValueError(f"{name} must not be negative, got {lowest}")
        _checks.indexable(f"each of {name}", int(known.max(initial=0)))
        known = known.astype(_INT32)
    return value, known
