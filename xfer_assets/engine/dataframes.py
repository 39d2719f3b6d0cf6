"""Lossless conversion of columns to DataFrames. This module imports pandas."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from decimal import DecimalException
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import pandas as pd
from bson import Decimal128

from xfer_assets.codec.field_profiler import MAX_SAFE_INTEGER
from xfer_assets.codec.transposition import NAT_VALUE
from xfer_assets.engine.columns import Column, Table
from xfer_assets.engine.gc_tuning import raise_gc_threshold


@raise_gc_threshold(10_000_000)  # no allocated object becomes garbage
def build_dataframe(tables: Iterable[Table]) -> pd.DataFrame:
    column_chunks: dict[str, list[Column]] = defaultdict(list)
    column_lengths, row_count = defaultdict[str, int](int), 0

    def pad_column(column_name: str) -> None:
        if column_lengths[column_name] < row_count:
            column_chunks[column_name].append(Column.from_values([None] * (row_count - column_lengths[column_name])))

    for table in tables:
        for column_name, column in table.columns.items():
            pad_column(column_name)
            column_chunks[column_name].append(column)
            column_lengths[column_name] = row_count + table.row_count
        row_count += table.row_count
    series_by_name = {}
    for column_name in column_lengths:
        pad_column(column_name)
        series_by_name[column_name] = _build_series(column_chunks.pop(column_name))
    return pd.DataFrame(series_by_name, index=pd.RangeIndex(row_count), copy=False)


def iter_dataframes(tables: Iterable[Table], chunk_row_count: int) -> Iterator[pd.DataFrame]:
    """Yield DataFrames of up to `chunk_row_count` rows, with a continuous index."""
    if chunk_row_count < 1:
        raise ValueError(f"`rows` must be at least 1, got {chunk_row_count}")
    table_iterator, start_index = iter(tables), 0
    partial_tables: list[Table] = []  # the table that the previous chunk consumed up to `row_offset`
    row_offset = 0

    def iter_chunk_tables() -> Iterator[Table]:
        nonlocal row_offset
        missing_row_count = chunk_row_count
        while missing_row_count and (table := partial_tables.pop() if partial_tables else next(table_iterator, None)):
            slice_row_count = min(missing_row_count, table.row_count - row_offset)
            yield (
                table
                if slice_row_count == table.row_count
                else table.slice_rows(slice(row_offset, row_offset + slice_row_count))
            )
            missing_row_count, row_offset = (
                missing_row_count - slice_row_count,
                (row_offset + slice_row_count) % table.row_count,
            )
            if row_offset:
                partial_tables.append(table)

    while len(chunk := build_dataframe(iter_chunk_tables())):
        chunk.index = pd.RangeIndex(start_index, start_index := start_index + len(chunk))
        yield chunk


def _build_series(column_chunks: list[Column]) -> pd.Series:
    """Return a Series of the narrowest lossless dtype, falling back to `object`."""
    value_types = set[type]().union(*(column.value_types for column in column_chunks))
    has_nulls = NoneType in value_types
    value_types.discard(NoneType)
    if value_types == {datetime}:  # in milliseconds, as in BSON: nanoseconds overflow in the year 2262
        timestamp_chunks = [
            column.packed_values if datetime in column.value_types else [NAT_VALUE] * len(column.packed_values)
            for column in column_chunks
        ]
        return pd.Series(np.concatenate(timestamp_chunks).view("datetime64[ms]")).dt.tz_localize("UTC")
    if value_types in ({int}, {float}) and not has_nulls:
        return pd.Series(np.concatenate([column.packed_values for column in column_chunks]), copy=False)
    values = list(chain.from_iterable(column.values for column in column_chunks))
    if value_types == {bool}:
        return _build_nullable_series(values, has_nulls, np.bool_, pd.arrays.BooleanArray)
    if value_types == {int}:
        return _build_nullable_series(values, has_nulls, np.int64, pd.arrays.IntegerArray)
    if value_types in ({float}, {int, float}):
        are_integers_exact = int not in value_types or all(
            abs(value) <= MAX_SAFE_INTEGER for value in values if type(value) is int
        )
        # pandas treats NaN as null, so only the object dtype distinguishes them.
        if are_integers_exact and not (has_nulls and any(map(math.isnan, filter(None, values)))):
            return _build_nullable_series(values, has_nulls, np.float64, pd.arrays.FloatingArray)
    if Decimal128 in value_types:
        values = list(map(_convert_decimal128, values))
    object_array = np.fromiter(values, object, len(values))
    return pd.Series(object_array, dtype=None if value_types == {str} else object, copy=False)


def _build_nullable_series(values: list[Any], has_nulls: bool, dtype: Any, array_type: Any) -> pd.Series:
    if not has_nulls:
        return pd.Series(np.fromiter(values, dtype, len(values)), copy=False)
    array = np.fromiter((0 if value is None else value for value in values), dtype, len(values))
    return pd.Series(array_type(array, np.array([value is None for value in values])), copy=False)


def _convert_decimal128(value: Any) -> Any:
    if type(value) is Decimal128:
        with suppress(DecimalException):  # PyMongo cannot convert every legal value
            return value.to_decimal()
    return value
