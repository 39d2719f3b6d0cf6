"""The net difference between two snapshots: one row per `_id`, with its operation in `_op`."""

from functools import partial

from xfer_assets.codec.bson import encode_document, encode_element, encode_string, find_value
from xfer_assets.datasets.merge import CONTENT_KEY
from xfer_assets.datasets.stored_partition import StoredPartition
from xfer_assets.datasets.workspace import Workspace, concatenate_plans
from xfer_assets.engine.shards import Batch
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError

OPERATION_FIELD = "_op"


def plan_changes(
    current_snapshot: StoredPartition, previous_snapshot: StoredPartition | None, workspace: Workspace
) -> ReadPlan:
    """Plan the changes from `previous_snapshot` to `current_snapshot`. If the former is None, each row is an insert."""

    def plan_operation(operation: str, rows: StoredPartition, excluded_partitions: list[StoredPartition]) -> ReadPlan:
        return workspace.plan_difference(rows, excluded_partitions, handle_rows=partial(_add_operation, operation))

    if not previous_snapshot:
        return plan_operation("insert", current_snapshot, [])
    current_only_rows = workspace.spool_rows(
        workspace.plan_difference(current_snapshot, [previous_snapshot], key_fields=CONTENT_KEY)
    )
    previous_only_rows = workspace.spool_rows(
        workspace.plan_difference(previous_snapshot, [current_snapshot], key_fields=CONTENT_KEY)
    )
    inserted_rows = workspace.spool_rows(workspace.plan_difference(current_only_rows, [previous_only_rows]))
    return concatenate_plans(
        [
            plan_operation("insert", inserted_rows, []),
            plan_operation("update", current_only_rows, [inserted_rows]),
            plan_operation("delete", previous_only_rows, [current_only_rows]),
        ]
    )


def _add_operation(operation: str, documents: list[bytes]) -> Batch:
    field_name = OPERATION_FIELD.encode()
    if operation == "delete":
        id_values = filter(None, (find_value(document, [b"_id"]) for document in documents))
        bodies = [encode_element(b"_id", id_value) for id_value in id_values]
    elif any(field_name in document and find_value(document, [field_name]) for document in documents):
        raise XferError(
            f"A document has the field `{OPERATION_FIELD}`, which `changes` uses for the operation",
            "Rename or exclude the field with `source.pipeline`, or remove `changes` from `outputs`.",
        )
    else:
        bodies = [document[4:-1] for document in documents]
    operation_element = encode_element(field_name, encode_string(operation))
    rows = [encode_document(body + operation_element) for body in bodies]
    return Batch.from_rows(rows, {f"{operation}s": len(rows)})
