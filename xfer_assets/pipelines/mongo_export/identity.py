"""Determines whether the rows of an export have a stable identity."""

from typing import Any

from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.stores.mongo.reader import CollectionReader

_NONLOCAL_OPERATORS = {"$sort", "$lookup", "$graphLookup", "$rand", "$sampleRate", "$function", "$where", "$meta"}
_NONLOCAL_OPERATORS |= {"$$NOW", "$$CLUSTER_TIME", "$$USER_ROLES"}


@retry_transient_errors
def find_key_fields(source: CollectionReader) -> tuple[str, ...]:
    """Return the fields that identify a row of `source` across runs, or () if rows have no stable identity."""
    base_namespace, base_info, view_stages = source.namespace.resolve_view(source.collection_info)
    base_info = base_info or base_namespace.get_collection_info()  # raises NotFoundError
    if not is_id_preserved(view_stages + source.build_stages({})) or "drop" in source.id_mask_actions:
        return ()
    if timeseries := base_info["options"].get("timeseries"):  # its `_id` need not be unique
        return "_id", timeseries["timeField"]
    return ("_id",)


@retry_transient_errors
def find_unpatchable_reason(source: CollectionReader) -> str | None:
    """Return why rereading the changed documents of `source` by `_id` could differ from a full read, or None."""
    if (collection_type := source.collection_info["type"]) != "collection":
        return f"a {collection_type} has no change stream"
    if source.collection_info["options"].get("capped"):
        return "a patch would change the order of a capped collection"
    if source.id_mask_actions:
        return "`mask` covers `_id`"
    if not find_key_fields(source):
        return "`projection` or `pipeline` does not preserve one row per `_id`"
    if operator := _find_nonlocal_operator(source.build_stages(source.filter)):
        return f"with {operator}, a row or its order depends on more than its own document"
    return None


def _find_nonlocal_operator(node: Any) -> str | None:
    if isinstance(node, dict):
        node = [*node, *node.values()]
    if isinstance(node, list):
        return next(filter(None, map(_find_nonlocal_operator, node)), None)
    operator = node.partition(".")[0] if isinstance(node, str) else None
    return operator if operator in _NONLOCAL_OPERATORS else None


def is_id_preserved(stages: list[dict[str, Any]]) -> bool:
    return all(
        _is_id_preserved_by_stage(stage_name, argument) for stage in stages for stage_name, argument in stage.items()
    )


def _is_id_preserved_by_stage(stage_name: str, argument: Any) -> bool:
    """Return whether `{stage_name: argument}` outputs each document at most once, independently, with its `_id`."""
    match stage_name, argument:
        case "$match" | "$sort" | "$redact", _:
            return True
        case "$project", dict():
            field_names = [
                field_name for field_name, expression in argument.items() if (field_name, expression) != ("_id", 1)
            ]
        case "$set" | "$addFields" | "$unset", dict() | list():
            field_names = list(argument)
        case ("$unset", str(field_name)) | ("$lookup" | "$graphLookup", {"as": str(field_name)}):
            field_names = [field_name]
        case _:
            return False
    return all(field_name.partition(".")[0] != "_id" for field_name in field_names)
