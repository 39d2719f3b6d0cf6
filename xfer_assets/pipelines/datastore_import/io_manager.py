"""Storage of imported entities that never drops the only copy of an entity."""

from dataclasses import dataclass

from xfer_assets.datasets.replacement import ALLOW_SHRINK_HINT, SOURCE_SETTINGS_KEY, validate_settings
from xfer_assets.datasets.staging import StagingCollection
from xfer_assets.engine.documents import Document
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import XferError, format_count
from xfer_assets.io_managers.mongo import MongoIOManager
from xfer_assets.pipelines.datastore_import.plan import get_backup_versions
from xfer_assets.stores.mongo.connection import translate_errors


@dataclass(eq=False)
class EntityIOManager(MongoIOManager):
    """Unless `plan.force` is set, a stored entity may be dropped only while its source backups still exist."""

    def validate_staging(self, staging: StagingCollection, plan: ReadPlan) -> None:
        if plan.force or not (previous_result := staging.previous_result):
            return
        validate_settings(plan.metadata.get(SOURCE_SETTINGS_KEY, {}), previous_result)
        has_all_backups = get_backup_versions(previous_result.metadata) <= get_backup_versions(plan.metadata)
        if has_all_backups and SOURCE_SETTINGS_KEY in previous_result.metadata:
            return
        if drop_summary := _summarize_dropped_entities(staging):
            reason = "`kinds` or the backups have changed" if has_all_backups else "a backup was deleted or overwritten"
            raise XferError(
                f"The import would drop {drop_summary['count']:,} of "
                f"{format_count(previous_result.row_count, 'stored entity', 'stored entities')}, "
                f"such as {drop_summary['example']!r}, because {reason} since the import of "
                f"{', '.join(previous_result.metadata.get('backups', ()))}",
                ALLOW_SHRINK_HINT,
            )


@retry_transient_errors
def _summarize_dropped_entities(staging: StagingCollection) -> Document | None:
    """Return the count and an example of the `_id` values that the target has and `staging` lacks."""
    stages: list[Document] = [
        {"$project": {"_id": 1}},
        {
            "$lookup": {
                "from": staging.namespace.collection,
                "localField": "_id",
                "foreignField": "_id",
                "as": "matches",
            }
        },
        {"$match": {"matches": {"$size": 0}}},
        {"$group": {"_id": None, "count": {"$sum": 1}, "example": {"$min": "$_id"}}},
    ]
    with translate_errors(staging.target):
        target = staging.target.get_collection().with_options(read_preference=staging.collection.read_preference)
        return next(target.aggregate(stages), None)
