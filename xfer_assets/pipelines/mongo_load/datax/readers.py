"""Translates the stream, txtfile and mongodb readers into a `source` and a list of reader fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xfer_assets.codec.java_dates import build_date_parser, has_timezone
from xfer_assets.errors import XferError
from xfer_assets.pipelines.mongo_load.datax import filters
from xfer_assets.pipelines.mongo_load.datax.columns import (
    DATE_FORMATS,
    INSTANT_FORMATS,
    ReaderField,
    is_wildcard,
    unescape_text,
)
from xfer_assets.pipelines.mongo_load.datax.context import CONNECTION_KEYS, TranslationContext, has_different_servers
from xfer_assets.pipelines.mongo_load.datax.document import Node

type ReaderTranslation = tuple[dict[str, Any], list[ReaderField] | None]

_SOURCE_OVERRIDE_HINT = "Supply the rows as files instead, with --source or `source`."


@dataclass(frozen=True)
class ReaderTranslator:
    reader_parameters: Node
    writer_parameters: Node
    channel_count: int
    context: TranslationContext

    def translate_plugin(self, plugin_name: str) -> ReaderTranslation:
        if not plugin_name:
            raise XferError("The job specifies no reader", _SOURCE_OVERRIDE_HINT)
        if plugin_name not in _READER_TRANSLATORS:
            raise XferError(
                f"The reader {plugin_name[:50]!r} is not supported: expected one of {', '.join(_READER_TRANSLATORS)}",
                _SOURCE_OVERRIDE_HINT,
            )
        if not self.reader_parameters:
            raise self.reader_parameters.build_error("is empty, so the job reads nothing", _SOURCE_OVERRIDE_HINT)
        return _READER_TRANSLATORS[plugin_name](self)

    def _translate_stream(self) -> ReaderTranslation:
        parameters = self.reader_parameters.reject_unknown_keys("column sliceRecordCount")
        reader_fields, random_columns = [], []
        for column in parameters["column"].validate_present().get_items():
            column.reject_unknown_keys("type value random dateFormat name")
            column_type = column["type"].get_lowercase() or "string"
            formats = [column["dateFormat"].get_text() or DATE_FORMATS[0]] if column_type == "date" else []
            if column["value"] or (not column["random"] and column["value"].value == ""):
                reader_fields.append(ReaderField(column_type, formats, {"value": column["value"].get_text()}))
            else:
                random_columns.append(
                    self._translate_random_bounds(column["random"].validate_present(), column_type, formats)
                )
                reader_fields.append(ReaderField(column_type, INSTANT_FORMATS[:1] if formats else []))
        row_count = (parameters["sliceRecordCount"].validate_present().get_int() or 0) * self.channel_count
        if row_count < 1:
            raise parameters["sliceRecordCount"].build_error(
                f"must be at least 1, got {row_count // self.channel_count}"
            )
        return {"rows": row_count, "random": random_columns}, reader_fields

    def _translate_random_bounds(self, bounds: Node, column_type: str, formats: list[str]) -> dict[str, Any]:
        parse_bound: Callable[[str], int] = int
        if formats:
            timezone = "UTC" if has_timezone(formats[0]) else self.context.get_required_timezone(bounds)
            parse_bound = build_date_parser(formats[0], timezone)
        try:
            low, high = (parse_bound(bound_text.strip()) for bound_text in bounds.get_text().split(","))
        except ValueError:
            raise bounds.build_error(
                f"must be two comma-separated bounds, such as '0, 10', got {bounds.get_text()[:50]!r}"
            ) from None
        return {"type": column_type, "low": low, "high": high}

    def _translate_txtfile(self) -> ReaderTranslation:
        parameters = self.reader_parameters.reject_unknown_keys(
            "path column fieldDelimiter encoding compress skipHeader nullFormat csvReaderConfig fileFormat"
        )
        for key, allowed_values in (("compress", "none zip gzip bzip2 zstd"), ("fileFormat", "csv text")):
            if parameters[key] and parameters[key].get_lowercase() not in allowed_values.split():
                raise parameters[key].build_error(
                    f"must be one of {', '.join(allowed_values.split())}, got {parameters[key].get_text()[:50]!r}"
                )
        paths = [path_node.get_text(is_strict=True) for path_node in parameters["path"].validate_present().get_items()]
        csv_config = parameters["csvReaderConfig"].parse_embedded_json()
        source: dict[str, Any] = {
            "path": [path if "://" in path else str(self.context.base_directory / path) for path in paths],
            "recursive": True,
            "format": "csv",
            "delimiter": unescape_text(parameters["fieldDelimiter"].get_text()) or ",",
            "quote": _get_quote_character(csv_config),
            "trim_whitespace": not csv_config["trimWhitespace"] or csv_config["trimWhitespace"].get_bool(),
            "header": False,
            "skip_lines": int(parameters["skipHeader"].get_bool()),
            "encoding": parameters["encoding"].get_lowercase() or "utf-8",
        }
        if parameters["nullFormat"].value is not None:
            source["null_marker"] = parameters["nullFormat"].get_text()
        columns_node = parameters["column"]
        return source, None if is_wildcard(columns_node) or not columns_node else list(
            map(_translate_reader_field, columns_node.get_items())
        )

    def _translate_mongodb(self) -> ReaderTranslation:
        parameters = self.reader_parameters.reject_unknown_keys(
            f"{CONNECTION_KEYS} column query useSplitVector splitFactor batchSize fetchSize "
            "cursorTimeoutInMs hint objectIdOutputType"
        )
        if (output_type := parameters["objectIdOutputType"]).get_lowercase() not in ("", "hexstring"):
            raise output_type.build_error(f"must be hexString, got {output_type.get_text()[:50]!r}")
        uri_env = "MONGO_URI_SOURCE" if has_different_servers(parameters, self.writer_parameters) else "MONGO_URI"
        source: dict[str, Any] = {**self.context.resolve_collection(parameters, uri_env)}
        source["filter"] = filters.translate_query(parameters["query"], self.context)
        if is_wildcard(columns_node := parameters["column"].validate_present()):
            return source, None
        source["fields"], reader_fields = [], []
        for column in columns_node.get_items():
            if isinstance(column.value, str):
                source["fields"].append(column.get_static_name())
                reader_fields.append(ReaderField())
                continue
            column.reject_unknown_keys("name type splitter itemtype")
            if (column_type := column["type"].get_lowercase().removeprefix("document.")) == "combine":
                raise column["type"].build_error(
                    "is combine, which is not supported", "List each field as a separate column."
                )
            source["fields"].append(column["name"].get_static_name())
            formats = INSTANT_FORMATS if column_type == "date" else []
            reader_fields.append(
                ReaderField(column_type, formats, is_joined_array=column_type == "array" and bool(column["splitter"]))
            )
        return source, reader_fields


def _translate_reader_field(column: Node) -> ReaderField:
    column.reject_unknown_keys("index value type format name")
    if column["index"] and column["value"]:
        raise column.build_error("has both `index` and `value`", "Remove one of the two keys.")
    formats = [column["format"].get_text()] if column["format"] else []
    if column["value"].value is not None and not column["index"]:
        return ReaderField(column["type"].get_lowercase(), formats, {"value": column["value"].get_text()})
    return ReaderField(column["type"].get_lowercase(), formats, {"index": column["index"].validate_present().get_int()})


def _get_quote_character(csv_config: Node) -> str | None:
    csv_config.reject_unknown_keys("useTextQualifier textQualifier safetySwitch skipEmptyRecords trimWhitespace")
    if csv_config["useTextQualifier"] and not csv_config["useTextQualifier"].get_bool():
        return None
    quote = csv_config["textQualifier"].get_text() or '"'
    return chr(int(quote)) if quote.isdecimal() and 1 < len(quote) < 4 else quote


_READER_TRANSLATORS = {
    "stream": ReaderTranslator._translate_stream,
    "txtfile": ReaderTranslator._translate_txtfile,
    "mongodb": ReaderTranslator._translate_mongodb,
}
