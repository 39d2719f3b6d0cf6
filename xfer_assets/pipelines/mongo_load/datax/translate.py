"""Translates a job into the attributes of a MongoLoad. Explicit attributes override the job's."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from xfer_assets.engine.date_template import has_date_placeholder
from xfer_assets.engine.progress import count_available_cpus
from xfer_assets.errors import XferError
from xfer_assets.pipelines.mongo_load.datax import filters
from xfer_assets.pipelines.mongo_load.datax.columns import translate_columns
from xfer_assets.pipelines.mongo_load.datax.context import CONNECTION_KEYS, TranslationContext
from xfer_assets.pipelines.mongo_load.datax.document import Node, read_job
from xfer_assets.pipelines.mongo_load.datax.readers import ReaderTranslator

type Attributes = dict[str, Any]
type PluginStep = tuple[str, Node]  # a plugin's name, and its parameters


def merge_job_attributes(
    overrides: Attributes, job_path: Path, variables: Mapping[str, str], datasources: Mapping[str, Mapping[str, Any]]
) -> Attributes:
    try:
        context = TranslationContext(job_path.parent, overrides.get("timezone"), datasources)
        return _translate_job(read_job(job_path, variables), overrides, context) | overrides
    except XferError as error:
        raise XferError(f"{job_path.name}: {error.message}", error.hint) from None


def _translate_job(root: Node, overrides: Attributes, context: TranslationContext) -> Attributes:
    setting = (root["job"] or root)["setting"].reject_unknown_keys(
        "speed errorLimit jvmOption timeZone locale executeMode keyVersion dryRun"
    )
    if setting["dryRun"].get_bool():
        raise setting["dryRun"].build_error("is not supported", "Remove it to load the rows.")
    (reader_plugin, reader), (writer_plugin, writer) = _find_reader_and_writer(root)
    if writer_plugin != "mongodb":
        raise XferError(f"The writer {writer_plugin[:50]!r} is not supported: expected mongodb")
    writer.validate_present().reject_unknown_keys(
        f"{CONNECTION_KEYS} column writeMode upsertInfo preSql batchSize useSplitVector jvmOption"
    )
    timezone_node = setting["timeZone"] or root["common"]["column"]["timeZone"]
    context = replace(context, timezone=context.timezone or _to_iana_timezone(timezone_node.get_text()) or None)
    speed_node = setting["speed"].reject_unknown_keys(
        "channel concurrent byte bytes record throttle mbps jvmOption dmu batchSize"
    )

    attributes: Attributes = {"timezone": context.timezone or "UTC"}
    reader_fields = None
    if "source" not in overrides:
        channel_count = _compute_channel_count(speed_node, root["core"]["transport"]["channel"]["speed"])
        attributes["source"], reader_fields = ReaderTranslator(reader, writer, channel_count, context).translate_plugin(
            reader_plugin
        )
    if "source" not in overrides or "columns" not in overrides:
        attributes["columns"] = translate_columns(writer, reader_fields, context)
    loaded_columns = (attributes | overrides)["columns"]
    translators: dict[str, Callable[[], Any]] = {
        "destination": lambda: context.resolve_collection(writer),
        "before": lambda: filters.translate_pre_sql(writer["preSql"], loaded_columns, context),
        "error_limit": lambda: _translate_error_limit(setting["errorLimit"]),
        "speed": lambda: _translate_speed(speed_node),
    }
    attributes |= {
        setting_name: translate_setting()
        for setting_name, translate_setting in translators.items()
        if setting_name not in overrides
    }
    if "rows" in attributes.get("source", ()):
        attributes["source"]["is_daily"] = has_date_placeholder(attributes | overrides)
    return attributes | _translate_write_mode(writer)


def _find_reader_and_writer(root: Node) -> tuple[PluginStep, PluginStep]:
    """Return the reader and the writer, from either `job.content` (DataX) or `steps` (DataWorks)."""
    if root["job"]:
        contents = root["job"]["content"].validate_present().get_items()
        if len(contents) > 1:
            raise root["job"]["content"].build_error(
                f"has {len(contents)} entries, expected 1", "Create a separate job for each entry."
            )
        content = contents[0].reject_unknown_keys("reader writer")
        reader, writer = (
            (_get_plugin_name(content[role]["name"], role), content[role]["parameter"]) for role in ("reader", "writer")
        )
        return reader, writer
    if not root["steps"]:
        raise root.build_error("is not a valid job: it has neither `job.content` nor `steps`")
    steps: dict[str, PluginStep] = {}
    for step in root["steps"].get_items():
        role = step["category"].validate_present().get_lowercase()
        if role not in ("reader", "writer"):
            if step["stepType"] or step["parameter"]["nodes"]:  # the DataWorks editor adds an empty step
                raise step.build_error("transforms the rows, which is not supported")
        elif role in steps:
            raise step.build_error(f"is a second {role}", f"Create a separate job for each {role}.")
        steps[role] = _get_plugin_name(step["stepType"], role), step["parameter"]
    if "writer" not in steps:
        raise root["steps"].build_error("has no writer")
    return steps.get("reader", ("", root["reader"])), steps["writer"]


def _get_plugin_name(name_node: Node, role: str) -> str:
    plugin_name = name_node.get_lowercase().removesuffix(role)
    return "mongodb" if plugin_name == "mongo" else plugin_name


def _to_iana_timezone(timezone: str) -> str:
    """Return the IANA name of the Java `timezone`: GMT+8 becomes Etc/GMT-8."""
    match = re.fullmatch(r"(?:GMT|UTC)([+-])(\d\d?)(?::00)?", timezone.strip().upper())
    return f"Etc/GMT{-int(match[1] + match[2]):+}" if match else timezone.strip()


def _translate_write_mode(writer: Node) -> Attributes:
    mode_node = writer["writeMode"]
    upsert_node = writer["upsertInfo"].parse_embedded_json().reject_unknown_keys("isUpsert upsertKey")
    if isinstance(mode_node.value, str) and mode_node and not mode_node.get_lowercase().startswith("{"):
        match = re.fullmatch(r"(?i:insert|update(?: *\((.+)\))?)", mode_node.get_static_name().strip())
        if not match:
            raise mode_node.build_error(f"must be insert or update(key), got {mode_node.get_text()[:50]!r}")
        key_text = "" if mode_node.get_lowercase() == "insert" else match[1] or "_id"
    else:
        mode_node = mode_node.parse_embedded_json().reject_unknown_keys("isReplace replaceKey")
        key_text = mode_node["replaceKey"].get_static_name() if mode_node["isReplace"].get_bool() else ""
    if upsert_node["isUpsert"].get_bool():
        if mode_node and key_text != upsert_node["upsertKey"].get_static_name():
            raise upsert_node.build_error("conflicts with `writeMode`", "Remove one of the two keys.")
        key_text = upsert_node["upsertKey"].get_static_name()
    return (
        {"write_mode": "replace", "key": [field_name.strip() for field_name in key_text.split(",")]} if key_text else {}
    )


def _translate_error_limit(limit_node: Node) -> Attributes:
    limit_node.reject_unknown_keys("record percentage")
    if limit_node["record"] or not limit_node["percentage"]:
        return {"records": limit_node["record"].get_int() or 0}
    if not 0 <= (fraction := limit_node["percentage"].get_float() or 0) <= 1:
        raise limit_node["percentage"].build_error(f"must be from 0 to 1, got {fraction}", "Write 0.02 for 2%.")
    return {"fraction": fraction}


def _get_positive_limit(limit_node: Node) -> float | None:
    """Return the value of `limit_node` if it is positive, otherwise None: -1 and 0 mean unlimited."""
    return max(limit_node.get_float() or 0, 0) or None


def _compute_channel_count(speed_node: Node, channel_speed_node: Node) -> int:
    """Return the channel count. The total rate divided by the per-channel rate overrides `channel`."""
    rates = [
        (_get_positive_limit(speed_node[key]), _get_positive_limit(channel_speed_node[key]))
        for key in ("byte", "record")
    ]
    channel_counts = [
        int(total_rate // channel_rate) for total_rate, channel_rate in rates if total_rate and channel_rate
    ]
    return max(1, min(channel_counts, default=speed_node["channel concurrent"].get_int() or 1))


def _translate_speed(speed_node: Node) -> Attributes:
    worker_count = speed_node["channel concurrent"].get_int() or 0
    bytes_per_second = _get_positive_limit(speed_node["byte bytes"])
    megabytes_per_second = (
        _get_positive_limit(speed_node["mbps"].validate_present()) if speed_node["throttle"].get_bool() else None
    )
    return {
        "workers": min(worker_count, count_available_cpus()) if worker_count > 0 else None,
        "megabytes_per_second": megabytes_per_second or (bytes_per_second and bytes_per_second / 1e6),
        "records_per_second": _get_positive_limit(speed_node["record"]),
    }
