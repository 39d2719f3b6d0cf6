"""Queries on a date field, for each representation that `date_format` names. All use the field's index.

Every format also accepts BSON dates, which a partially migrated collection contains.
In an array, the earliest date is used.
"""

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any, Literal

from bson import DatetimeMS
from pymongo.collection import Collection

from xfer_assets.engine.documents import Document
from xfer_assets.stores.mongo import ranges

DateFormat = Literal["iso", "epoch_seconds", "epoch_millis"]

MIN_DATE = DatetimeMS(-(2**63))
_ONE_DAY = timedelta(days=1)
_MAX_DATE = datetime(5000, 1, 1, tzinfo=UTC)  # a larger epoch number is not a date
_PLAUSIBLE_PERIOD = (datetime(1990, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC))
_CALENDAR_DATE_PATTERN = (
    r"\d{4}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)-02-29"
)
# Validity depends only on this pattern, so that the index can evaluate it. Groups: date, hours and minutes, seconds,
# milliseconds, UTC designator, offset.
_ISO_PATTERN = (
    rf"({_CALENDAR_DATE_PATTERN})(?:[Tt ]((?:[01]\d|2[0-3]):[0-5]\d)(?::(?:([0-5]\d)|60)(?:[.,](\d{{1,3}})\d*)?)?"
    r"(?: ?(?:([Zz]|UTC)|([+-](?:[01]\d|2[0-3])(?::?[0-5]\d)?)))?)?\z"
)


@dataclass(frozen=True)
class DateField:
    """A field of BSON dates."""

    name: str

    def build_range_filter(self, start_time: datetime | None, end_time: datetime | None, timezone: str) -> Document:
        """Match dates in [`start_time`, `end_time`).

        A bound of None is unbounded. Text without a UTC offset is interpreted in `timezone`.
        """
        if start_time and end_time:
            return ranges.build_date_filter(self.name, start_time, end_time)
        return {self.name: _build_interval(start_time, end_time)}

    def build_dated_filter(self) -> Document:
        return {self.name: {"$gte": MIN_DATE}}  # unlike $type, this and its negation have tight index bounds

    def build_undated_filters(self) -> list[Document]:
        """Return disjoint filters. Combined by $or, they would make the server fetch every document."""
        return [{self.name: {"$not": {"$gte": MIN_DATE}}}]

    def build_milliseconds_expression(self, timezone: str) -> Document:
        """Return the aggregation expression for the date as epoch milliseconds."""
        return {"$toLong": f"${self.name}"}

    def split_range(
        self,
        collection: Collection[Document],
        start_time: datetime,
        end_time: datetime,
        timezone: str,
        range_count: int,
    ) -> list[Document]:
        """Return about `range_count` disjoint filters whose union is `build_range_filter`."""
        return ranges.split_by_date(collection, self.name, start_time, end_time, range_count)


class _FormattedDateField(DateField, ABC):
    """A field of dates stored as text or numbers.

    A range query combines an interval of stored values, which uses the index, with an exact filter.
    """

    @abstractmethod
    def _get_bounds(self, start_time: datetime | None, end_time: datetime | None) -> tuple[Any, Any]: ...

    @abstractmethod
    def _build_exact_filter(
        self, start_time: datetime | None, end_time: datetime | None, timezone: str
    ) -> Document: ...

    @abstractmethod
    def _compute_split_points(self, min_value: Any, max_value: Any, range_count: int) -> set[Any]: ...

    def build_range_filter(self, start_time: datetime | None, end_time: datetime | None, timezone: str) -> Document:
        intervals = [_build_interval(*self._get_bounds(start_time, end_time)), _build_interval(start_time, end_time)]
        return {
            "$or": [{self.name: interval} for interval in intervals],
            **self._build_exact_filter(start_time, end_time, timezone),
        }

    def split_range(
        self,
        collection: Collection[Document],
        start_time: datetime,
        end_time: datetime,
        timezone: str,
        range_count: int,
    ) -> list[Document]:
        lower_bound, upper_bound = self._get_bounds(start_time, end_time)
        exact_filter = self._build_exact_filter(start_time, end_time, timezone)
        formatted_filter = {self.name: _build_interval(lower_bound, upper_bound)}
        min_value, max_value = (
            ranges.find_boundary_value(collection, formatted_filter | exact_filter, self.name, direction)
            for direction in (1, -1)
        )
        split_points = set()
        with suppress(TypeError, ValueError):  # the value is missing, an array or a leap second
            split_points = self._compute_split_points(min_value, max_value, range_count)
        bounds = [
            lower_bound,
            *sorted(point for point in split_points if lower_bound < point < upper_bound),
            upper_bound,
        ]
        filters: list[Document] = [{self.name: _build_interval(lower_bound, bounds[1])}]
        filters += [ranges.build_date_filter(self.name, *bound_pair) for bound_pair in pairwise(bounds[1:])]
        filters.append({self.name: _build_interval(start_time, end_time), "$nor": [formatted_filter]})
        return [{"$and": [range_filter, exact_filter]} for range_filter in filters]


class IsoDateField(_FormattedDateField):
    """A field of ISO 8601 text. An offset shifts the text's date by at most one day."""

    def build_dated_filter(self) -> Document:
        return {"$or": [{self.name: {"$regex": f"^{_ISO_PATTERN}"}}, super().build_dated_filter()]}

    def build_undated_filters(self) -> list[Document]:
        other_type_filter = {"$and": [{self.name: {"$not": {"$gte": ""}}}, *super().build_undated_filters()]}
        invalid_text_filter = {self.name: {"$regex": f"^(?!{_ISO_PATTERN})"}}
        return [other_type_filter, invalid_text_filter | {"$nor": [self.build_dated_filter()]}]

    def build_milliseconds_expression(self, timezone: str) -> Document:
        def build_group_expression(group_index: int, default: Any) -> Document:
            return {"$ifNull": [{"$arrayElemAt": ["$$match.captures", group_index]}, default]}

        string_expression = {"$convert": {"input": "$$this", "to": "string", "onError": None}}
        date_parts = [
            build_group_expression(0, None),
            "T",
            build_group_expression(1, "00:00"),
            ":",
            build_group_expression(2, "00"),
            ".",
            build_group_expression(3, "0"),
        ]
        timezone_expression = {
            "$cond": [build_group_expression(4, False), "UTC", build_group_expression(5, {"$literal": timezone})]
        }
        date_expression = {
            "$let": {
                "vars": {"match": {"$regexFind": {"input": string_expression, "regex": f"^{_ISO_PATTERN}"}}},
                "in": {"$dateFromString": {"dateString": {"$concat": date_parts}, "timezone": timezone_expression}},
            }
        }
        array_expression = _build_array_expression(f"${self.name}")
        for _ in range(self.name.count(".")):  # each component of the path can add a level of arrays
            concatenation = {"$concatArrays": ["$$value", _build_array_expression("$$this")]}
            array_expression = {"$reduce": {"input": array_expression, "initialValue": [], "in": concatenation}}
        return {"$toLong": {"$min": {"$map": {"input": array_expression, "in": date_expression}}}}

    def _get_bounds(self, start_time: datetime | None, end_time: datetime | None) -> tuple[str, str]:
        lower_bound = (start_time - _ONE_DAY).date().isoformat() if start_time else "0"
        return lower_bound, ((end_time or _MAX_DATE) + 2 * _ONE_DAY - timedelta.resolution).date().isoformat()

    def _build_exact_filter(self, start_time: datetime | None, end_time: datetime | None, timezone: str) -> Document:
        lower_bound = int(DatetimeMS(start_time) if start_time else MIN_DATE)
        upper_bound = int(DatetimeMS(end_time or _MAX_DATE))
        # Null is less than every number, so it is never in the range.
        range_expression = {"$and": [{"$gte": ["$$time", lower_bound]}, {"$lt": ["$$time", upper_bound]}]}
        return {
            "$expr": {"$let": {"vars": {"time": self.build_milliseconds_expression(timezone)}, "in": range_expression}}
        }

    def _compute_split_points(self, min_value: Any, max_value: Any, range_count: int) -> set[Any]:
        lower_bound, upper_bound = (
            datetime.fromisoformat(iso_text).replace(tzinfo=None) for iso_text in (min_value, max_value)
        )
        split_times = (
            lower_bound + (upper_bound - lower_bound) * index / range_count for index in range(1, range_count)
        )
        return {split_time.isoformat(min_value[10:11] or "T", "milliseconds") for split_time in split_times}


@dataclass(frozen=True)
class EpochDateField(_FormattedDateField):
    """A field of numbers, of any numeric type, that count units of `unit_milliseconds` since 1970."""

    unit_milliseconds: int

    def build_dated_filter(self) -> Document:
        return {"$or": [{self.name: {"$lt": self._to_epoch_number(_MAX_DATE)}}, super().build_dated_filter()]}

    def build_undated_filters(self) -> list[Document]:
        non_date_filter = {self.name: {"$not": {"$lt": self._to_epoch_number(_MAX_DATE)}}}
        return [{"$and": [non_date_filter, *super().build_undated_filters()]}]

    def build_other_unit_filter(self) -> Document:
        """Match the numbers that are plausible dates in the other unit (seconds or milliseconds)."""
        other_unit_field = EpochDateField(self.name, 1000 // self.unit_milliseconds)
        return ranges.build_date_filter(self.name, *map(other_unit_field._to_epoch_number, _PLAUSIBLE_PERIOD))

    def build_milliseconds_expression(self, timezone: str) -> Document:
        field_reference = f"${self.name}"
        product = {"$multiply": [{"$toDecimal": field_reference}, self.unit_milliseconds]}
        return {"$toLong": {"$cond": [{"$isNumber": field_reference}, product, field_reference]}}

    def _to_epoch_number(self, instant: datetime) -> int:
        return int(DatetimeMS(instant)) // self.unit_milliseconds

    def _get_bounds(self, start_time: datetime | None, end_time: datetime | None) -> tuple[int | None, int]:
        return self._to_epoch_number(start_time) if start_time else None, self._to_epoch_number(end_time or _MAX_DATE)

    def _build_exact_filter(self, start_time: datetime | None, end_time: datetime | None, timezone: str) -> Document:
        return (
            {"$nor": [{self.name: {"$lt": bound}} for bound in (self._to_epoch_number(start_time), start_time)]}
            if start_time
            else {}
        )

    def _compute_split_points(self, min_value: Any, max_value: Any, range_count: int) -> set[Any]:
        # A Decimal128 converts to float only through str.
        lower_bound, upper_bound = float(str(min_value)), float(str(max_value))
        return {lower_bound + (upper_bound - lower_bound) * index / range_count for index in range(1, range_count)}


def create_date_field(field_name: str, date_format: DateFormat | None) -> DateField:
    if date_format == "iso":
        return IsoDateField(field_name)
    return (
        EpochDateField(field_name, 1000 if date_format == "epoch_seconds" else 1)
        if date_format
        else DateField(field_name)
    )


def _build_interval(lower_bound: Any, upper_bound: Any) -> Document:
    return {operator: bound for operator, bound in (("$gte", lower_bound), ("$lt", upper_bound)) if bound is not None}


def _build_array_expression(expression: str) -> Document:
    return {"$cond": [{"$isArray": expression}, expression, [expression]]}
