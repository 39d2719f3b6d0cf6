"""128-bit hashes of keys, as pairs of NumPy arrays, for joins that do not store the keys in memory."""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

type Array = NDArray[Any]


def hash_keys(keys: Iterable[bytes], seed: int = 0) -> Array:
    """Return one row per key, with the high and the low 64 bits of its hash."""
    return np.frombuffer(b"".join(map(xxh3_128_digest, keys, repeat(seed))), "<u8").reshape(-1, 2)


def sort_and_group_hashes(high_bits: Array, low_bits: Array) -> tuple[Array, Array]:
    """Return the stable sort order of the hashes, and a mask of the first element of each group of equal hashes."""
    sort_order = np.argsort(high_bits)
    is_group_start = np.ones(len(sort_order), bool)
    is_group_start[1:] = np.diff(high_bits[sort_order]) != 0
    if not is_group_start.all():  # only ties require the slower, stable sort
        sort_order = np.lexsort((low_bits, high_bits))
        is_group_start[1:] = (np.diff(high_bits[sort_order]) != 0) | (np.diff(low_bits[sort_order]) != 0)
    return sort_order, is_group_start
