"""Rewrites the partitions of an export through their IO managers."""

from collections.abc import Mapping
from dataclasses import dataclass

from xfer_assets.codec.masking import Mask
from xfer_assets.datasets.replacement import ERASED_COUNT_KEY
from xfer_assets.datasets.schema_store import SchemaStore
from xfer_assets.engine.documents import are_paths_overlapping
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.formats.parquet import ParquetFormat
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.pipelines.mongo_export.changes import ChangesOutput
from xfer_assets.pipelines.mongo_export.erasure.files import CHANGES, RAW, ExportFiles, FileKey
from xfer_assets.pipelines.mongo_export.parquet import ParquetOutput

_UNPINNABLE_TYPES = ("null", "struct", "empty struct", "array")


@dataclass(frozen=True)
class PartitionWriter:
    """Rewrites the partitions of `files`, each in its stored format and compression.

    Attributes:
        schema_pins: The `schema` setting. If None, the export is no longer configured, and its pins are inferred.
        mask: The `mask` setting.
    """

    files: ExportFiles
    schema_pins: Mapping[str, str] | None
    limits: ExecutionLimits
    mask: Mask

    @property
    def schema_store(self) -> SchemaStore:
        return SchemaStore(self.files.get_dataset("parquet").root)

    def get_inputs(self, file_key: FileKey) -> dict[str, FileKey]:
        """Return the `raw` partitions that `file_key` was built from, by the metadata key of their SHA-256."""
        inputs = {"made_from": FileKey(RAW, file_key.partition)} if file_key.stage != RAW else {}
        if previous_partition_key := self.files.get_write_result(file_key).metadata.get("previous_partition"):
            inputs["previous_sha256"] = FileKey(RAW, DailyPartition.from_key(previous_partition_key))
        return inputs

    def can_rebuild(self, file_key: FileKey) -> bool:
        """Return whether `rebuild_partition` would read the inputs of `file_key`, and all of them are readable."""
        inputs, files = self.get_inputs(file_key), self.files
        if file_key.stage == CHANGES and (
            files.find_previous_raw_key(file_key.partition) != inputs.get("previous_sha256")
            or self.mask.get("_id") == "drop"
        ):
            return False
        return bool(inputs) and all(
            raw_key in files.partitions and raw_key not in files.errors for raw_key in inputs.values()
        )

    def find_changed_inputs(self, file_key: FileKey) -> dict[str, FileKey]:
        """Return the stored inputs of `file_key` that have been replaced since it was built."""
        metadata = self.files.get_write_result(file_key).metadata
        return {
            metadata_key: raw_key
            for metadata_key, raw_key in self.get_inputs(file_key).items()
            if raw_key in self.files.partitions
            and self.files.get_write_result(raw_key).sha256 != metadata.get(metadata_key)
        }

    def find_erased_inputs(self, file_key: FileKey) -> dict[str, str | None]:
        """Return the new SHA-256 of each input of `file_key` that an erasure has rewritten since it was built."""
        write_results = {
            metadata_key: self.files.get_write_result(raw_key)
            for metadata_key, raw_key in self.find_changed_inputs(file_key).items()
        }
        return {
            metadata_key: write_result.sha256
            for metadata_key, write_result in write_results.items()
            if ERASED_COUNT_KEY in write_result.metadata
        }

    def rebuild_partition(self, file_key: FileKey) -> None:
        if file_key.stage != CHANGES:
            self.write_partition(file_key, self.files.partitions[FileKey(RAW, file_key.partition)].create_read_plan())
            return
        with create_temporary_directory() as directory:
            plan = self._create_changes_output(file_key).create_read_plan(file_key.partition, directory, self.limits)
            self.write_partition(file_key, plan)

    def write_partition(self, file_key: FileKey, plan: ReadPlan) -> None:
        manifest, dataset = self.files.partitions[file_key].manifest, self.files.get_dataset(file_key.stage)
        io_manager = ObjectIOManager(dataset, manifest.format, manifest.compression)
        if file_key.stage == CHANGES:
            io_manager = self._create_changes_output(file_key).create_io_manager()
        elif isinstance(manifest.format, ParquetFormat):
            io_manager = ParquetOutput(dataset, self._get_pins(file_key)).create_io_manager()
        self.files.record_commit(file_key, io_manager.write(file_key.partition, plan, ProgressTracker(self.limits)))

    def _create_changes_output(self, file_key: FileKey) -> ChangesOutput:
        get_dataset = self.files.get_dataset
        return ChangesOutput(get_dataset(CHANGES), self._get_pins(file_key), get_dataset(RAW), self.schema_store)

    def _get_pins(self, file_key: FileKey) -> Mapping[str, str]:
        if self.schema_pins is not None:
            return self.schema_pins
        file_format = self.files.partitions[file_key].manifest.format
        assert isinstance(file_format, ParquetFormat)
        inferred_types = self.schema_store.read_schema().describe_columns()
        return {
            path: type_name
            for path, type_name in file_format.schema.describe_columns().items()
            if type_name not in (inferred_types.get(path, type_name), *_UNPINNABLE_TYPES)
            and not any(are_paths_overlapping(path.replace("[]", ""), masked_path) for masked_path in self.mask)
        }
