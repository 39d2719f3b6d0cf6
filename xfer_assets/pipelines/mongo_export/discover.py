"""`xfer discover`: the YAML of a MongoDatabaseExport, from the indexes and a sample of each collection."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import pymongo
import yaml
from bson import encode
from pymongo.errors import PyMongoError

from xfer_assets.engine.concurrency import map_concurrently
from xfer_assets.engine.documents import Document
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.pipelines.mongo_export.collection_names import (
    MEMBER_NAME_PATTERN,
    list_collection_types,
    to_hashed_name,
    to_identifier,
)
from xfer_assets.pipelines.mongo_export.identity import find_unpatchable_reason
from xfer_assets.pipelines.mongo_export.personal_fields import find_personal_fields
from xfer_assets.stores.mongo.change_stream import find_unavailable_reason
from xfer_assets.stores.mongo.connection import Namespace, translate_errors
from xfer_assets.stores.mongo.date_formats import DateField, DateFormat, create_date_field
from xfer_assets.stores.mongo.reader import CollectionReader

QUERY_TIMEOUT_SECONDS = 10.0
_SAMPLE_DOCUMENT_COUNT = 100  # from each end of the collection
_MAX_SAMPLE_BYTES = 8 << 20
_MIN_PLAUSIBLE_DATE = datetime(2000, 1, 1, tzinfo=UTC)
_CREATION_NAME_PATTERN = re.compile("creat|insert", re.IGNORECASE)
# An order number or a phone number can have the magnitude of an epoch time, so the field name must also match.
_TIME_NAME_PATTERN = re.compile(r"(?i:created|creation|inserted|time|date|epoch|(^|[._])(at|ts|on)($|_))|[a-z](At|On)$")
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d(?:[Tt ]\d\d:|$)")
_MUTABLE_NAME_PATTERN = re.compile("updat|modif|chang|last|expir|birth", re.IGNORECASE)


class DateFieldProposal(NamedTuple):
    reason: str
    field: str | None = None
    first_date: date | None = None
    date_format: DateFormat | None = None


def discover_database(uri_env: str, database: str, destination: str) -> str:
    collection_types = list_collection_types(uri_env, database)
    exported_collections = [
        collection for collection, collection_type in collection_types.items() if collection_type != "view"
    ]
    namespaces = [Namespace(uri_env, database, collection) for collection in exported_collections]
    inspections = dict(zip(exported_collections, map_concurrently(_inspect_collection, namespaces), strict=True))
    first_dates = [proposal.first_date for proposal, *_ in inspections.values() if proposal.first_date]
    start_date = min([*first_dates, (DailyPartition.get_today() - 1).date])
    pipeline_name = to_identifier(database)
    source_yaml = f"database: {_quote_setting_value(database)}" + (
        f", uri_env: {_quote_text(uri_env)}" * (uri_env != "MONGO_URI")
    )
    lines = [
        "# `xfer run FILE` exports yesterday, and today's snapshot of each collection that has no date_field.",
        f"# For the history, run: xfer run FILE --from {start_date} --to today",
        "type: xfer_assets.MongoDatabaseExport",
        "attributes:",
        f"  name: {_quote_text(pipeline_name if pipeline_name[:1].isalpha() else f'db_{pipeline_name}')}",
        f'  start_date: "{start_date}"',
        f"  source: {{{source_yaml}}}",
        f"  destination: {_quote_text(destination)}",
        "  outputs: [parquet]",
        "  collections:",
    ]
    member_names = _assign_member_names(exported_collections)
    for collection in collection_types:
        if collection not in inspections:
            lines.append(f"    {_quote_text(collection)}: null  # a view; write {{}} to export it")
            continue
        proposal, mask, is_incremental = inspections[collection]
        lines.append(f"    {_quote_text(collection)}:")
        if member_names[collection] != collection:
            lines.append(f"      name: {_quote_text(member_names[collection])}  # in asset keys and paths")
        date_field = _quote_setting_value(proposal.field) if proposal.field else "null"
        lines.append(f"      date_field: {date_field}  # {proposal.reason}")
        if proposal.date_format:
            lines.append(f"      date_format: {proposal.date_format}")
        if is_incremental:
            lines.append("      incremental: true  # reads only the documents that have change events")
        if mask:
            mask_entries = ", ".join(f"{_quote_text(path)}: {action}" for path, action in mask.items())
            lines.append(f"      # mask: {{{mask_entries}}}  # these fields may contain personal data")
    return "\n".join(lines)


def _assign_member_names(collections: list[str]) -> dict[str, str]:
    """Return a readable name for each of `collections`, with a hash suffix if two names are equal, ignoring case."""
    member_names = {
        collection: collection if MEMBER_NAME_PATTERN.fullmatch(collection) else to_identifier(collection)
        for collection in collections
    }
    name_counts = Counter(member_name.lower() for member_name in member_names.values())
    return {
        collection: member_name
        if member_name and (name_counts[member_name.lower()] == 1 or collection == member_name.lower())
        else to_hashed_name(collection)
        for collection, member_name in member_names.items()
    }


def _quote_text(text: str) -> str:
    """Return `text` as a single-line YAML scalar that parses as the same string."""
    if re.fullmatch(r"[A-Za-z_/]([\w./-]|://)*", text, re.ASCII) and yaml.safe_load(text) == text:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")


def _quote_setting_value(text: str) -> str:
    """Quote `text`, and escape template syntax, which is expanded in values but not in keys."""
    return _quote_text(text.replace("{", "{{ '{' }}") if "{{" in text else text)


@retry_transient_errors
def _inspect_collection(namespace: Namespace) -> tuple[DateFieldProposal, dict[str, str], bool]:
    """Return the proposed `date_field`, `mask` and `incremental` settings for `namespace`."""
    reader = CollectionReader(namespace)
    is_time_series = reader.collection_info["type"] == "timeseries"
    with translate_errors(namespace):
        sample = _read_sample(namespace, 1) + ([] if is_time_series else _read_sample(namespace, -1))
        proposal = _propose_date_field(reader, sample)
    mask = find_personal_fields(sample)
    mask.pop(proposal.field or "", None)
    return proposal, mask, not (proposal.field or find_unpatchable_reason(reader) or find_unavailable_reason(namespace))


def _read_sample(namespace: Namespace, direction: int) -> list[Document]:
    collection, documents, size_bytes = namespace.get_collection(), [], 0
    options: dict[str, Any] = {"sort": [("$natural", direction)]} if direction < 0 else {}
    with collection.find(limit=_SAMPLE_DOCUMENT_COUNT, **options) as cursor:
        for document in cursor:
            documents.append(document)
            size_bytes += len(encode(document, codec_options=collection.codec_options))
            if size_bytes > _MAX_SAMPLE_BYTES:
                break
    return documents


def _propose_date_field(reader: CollectionReader, sample: list[Document]) -> DateFieldProposal:
    if not sample:
        return DateFieldProposal("a daily snapshot: the collection is empty")
    time_field = reader.collection_info["options"].get("timeseries", {}).get("timeField")
    field_paths = [time_field] if time_field else [next(iter(index["key"])) for index in reader.indexes]
    rejection_reasons = []
    for field_path in sorted(
        dict.fromkeys(field_paths), key=lambda field_path: not _CREATION_NAME_PATTERN.search(field_path)
    ):
        date_formats = {
            date_format
            for document in sample
            for date_format in _iter_date_formats(field_path, _get_path_value(document, field_path))
        }
        if not (date_formats and CollectionReader(reader.namespace, field_path).is_date_indexed):
            continue
        date_format = min(filter(None, date_formats), default=None)  # every format also accepts BSON dates
        try:
            with pymongo.timeout(QUERY_TIMEOUT_SECONDS):
                proposal = _evaluate_date_field(
                    reader.namespace, field_path, date_format, is_time_field=bool(time_field)
                )
        except PyMongoError as error:
            if not error.timeout:
                raise
            proposal = DateFieldProposal(f"was not verified within {QUERY_TIMEOUT_SECONDS:g} s")
        if proposal.field:
            return proposal
        rejection_reasons.append(f"{_quote_text(field_path)} {proposal.reason}")
    return DateFieldProposal(f"a daily snapshot: {'; '.join(rejection_reasons) or 'no indexed field contains dates'}")


def _iter_date_formats(field_path: str, field_value: Any) -> Iterator[DateFormat | None]:
    """Yield each `date_format` under which `field_value` is a plausible date. None represents a BSON date."""
    if isinstance(field_value, datetime):
        yield None
    elif isinstance(field_value, str) and _ISO_DATE_PATTERN.match(field_value):
        yield "iso"
    elif isinstance(field_value, int | float) and _TIME_NAME_PATTERN.search(field_path):
        min_seconds, max_seconds = _MIN_PLAUSIBLE_DATE.timestamp(), (datetime.now(UTC) + timedelta(1)).timestamp()
        if min_seconds <= field_value <= max_seconds:
            yield "epoch_seconds"
        if min_seconds <= field_value / 1000 <= max_seconds:
            yield "epoch_millis"


def _evaluate_date_field(
    namespace: Namespace, field_path: str, date_format: DateFormat | None, is_time_field: bool
) -> DateFieldProposal:
    """Propose the indexed `field_path` only if it assigns each document to exactly one partition up to today."""
    collection, date_field = namespace.get_collection(), create_date_field(field_path, date_format)

    def has_match(*queries: Document) -> bool:
        return any(collection.find_one(query, {"_id": 1}) is not None for query in queries)

    if not is_time_field:  # the server enforces one date in the time field of a time series
        if _MUTABLE_NAME_PATTERN.search(field_path):
            return DateFieldProposal("is indexed, but its name suggests that it is not a creation time")
        if has_match(*date_field.build_undated_filters()):
            return DateFieldProposal("is indexed, but is not a date in every document")
        query = {"find": namespace.collection, "filter": DateField(field_path).build_dated_filter()}
        query_plan = namespace.db.command(
            "explain", query, verbosity="queryPlanner", codec_options=collection.codec_options
        )
        if _has_multikey_scan(query_plan, field_path):
            return DateFieldProposal("is indexed, but contains arrays")
    implausible_ranges = (None, _MIN_PLAUSIBLE_DATE), (datetime.now(UTC) + timedelta(1), None)
    if has_match(
        *(date_field.build_range_filter(start_time, end_time, "UTC") for start_time, end_time in implausible_ranges)
    ):
        return DateFieldProposal(f"is indexed, but has dates before {_MIN_PLAUSIBLE_DATE.year} or in the future")
    if date_format:
        first_date = _find_first_date(namespace, date_field)
    else:
        first_time = _get_path_value(collection.find_one({}, {field_path: 1}, sort=[(field_path, 1)]), field_path)
        first_date = first_time.date() if isinstance(first_time, datetime) else None
    return DateFieldProposal("indexed, and a date in every document", field_path, first_date, date_format)


def _find_first_date(namespace: Namespace, date_field: DateField) -> date | None:
    """Return the earliest UTC date in `date_field`, or None if no document has one.

    It bisects with range queries, because the index order is not chronological across types and UTC offsets.
    """

    def has_document_before(partition: DailyPartition) -> bool:
        query = date_field.build_range_filter(None, partition.start, "UTC")
        return namespace.get_collection().find_one(query, {"_id": 1}) is not None

    partitions = DailyPartition(_MIN_PLAUSIBLE_DATE.date()).get_range(DailyPartition.get_today() + 2)
    index = bisect_left(partitions, True, key=has_document_before)
    return partitions[index - 1].date if index < len(partitions) else None


def _has_multikey_scan(plan_node: Any, field_path: str) -> bool:
    if isinstance(plan_node, dict):
        return bool(plan_node.get("multiKeyPaths", {}).get(field_path)) or _has_multikey_scan(
            list(plan_node.values()), field_path
        )
    return isinstance(plan_node, list) and any(_has_multikey_scan(child_node, field_path) for child_node in plan_node)


def _get_path_value(node: Any, path: str) -> Any:
    for field_name in path.split("."):
        node = node.get(field_name) if isinstance(node, dict) else None
    return node
