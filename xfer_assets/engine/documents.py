"""BSON decoding options, and comparison of dotted field paths."""

from datetime import UTC, datetime, timedelta
from typing import Any

import bson

type Document = dict[str, Any]

ID_KEY = ("_id",)
EPOCH, MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)  # the origin and unit of BSON dates
# Dates outside the years 1 to 9999 decode as DatetimeMS instead of raising.
CODEC_OPTIONS: bson.CodecOptions[Document] = bson.CodecOptions(
    tz_aware=True, datetime_conversion=bson.DatetimeConversion.DATETIME_AUTO
)
# Dates are in UTC regardless. In PyMongo, attaching tzinfo is six times as slow as constructing the datetime.
NAIVE_CODEC_OPTIONS = CODEC_OPTIONS.with_options(tz_aware=False, tzinfo=None)


def is_path_within(path: str, parent_path: str) -> bool:
    """Return whether `path` is `parent_path` or one of its descendants."""
    return f"{path}.".startswith(f"{parent_path}.")


def are_paths_overlapping(path: str, other_path: str) -> bool:
    """Return whether `path` and `other_path` are equal, or one is an ancestor of the other."""
    return is_path_within(path, other_path) or is_path_within(other_path, path)
