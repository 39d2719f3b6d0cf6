"""Test harness that runs a MongoExport and reads its output."""

import gzip
import json
from datetime import UTC, datetime

import dagster as dg
import pytest

from xfer_assets import MongoExport, build_definitions
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.instance import open_instance
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.stores.objects import parse_location

PARTITION_KEY = "2024-03-01"
NOON_UTC = datetime(2024, 3, 1, 12, tzinfo=UTC)


class ExportHarness:
    def __init__(self, db, destination):
        self.db, self.destination = db, str(destination)

    def build_attributes(self, source=(), **settings):
        default_source = {"database": self.db.name, "collection": "orders", "date_field": "at"}
        return {
            "name": "orders",
            "start_date": "2024-01-01",
            "source": {**default_source, **dict(source)},
            "destination": self.destination,
            "speed": {"workers": 2},
            **settings,
        }

    def create_definitions(self, source=(), **settings):
        return build_definitions(MongoExport(**self.build_attributes(source, **settings)))

    def run_job(
        self, first_partition_key=PARTITION_KEY, last_partition_key=None, *, config=None, source=(), **settings
    ):
        """Run the job from `first_partition_key` to `last_partition_key`, and set `self.result`.

        Exceptions of the run propagate.
        """
        job = self.create_definitions(source, **settings).resolve_job_def("orders_job")
        with open_instance() as instance:
            self.result = job.execute_in_process(
                instance=instance,
                tags={RANGE_START_TAG: first_partition_key, RANGE_END_TAG: last_partition_key or first_partition_key},
                run_config={"ops": {"orders__raw": {"config": config or {}}}},
            )
        return self

    def assert_run_fails(self, message_pattern, *partition_keys, **arguments):
        with pytest.raises(dg.Failure, match=message_pattern):
            self.run_job(*partition_keys, **arguments)

    def get_partition(self, asset_name="raw", partition_key=PARTITION_KEY):
        return Dataset(parse_location(self.destination) / "orders" / asset_name).get_partition(
            DailyPartition.from_key(partition_key)
        )

    def read_metadata(self, partition_key=PARTITION_KEY):
        return self.get_partition("raw", partition_key).manifest.write_result.metadata

    def read_lines(self, partition_key=PARTITION_KEY):
        return gzip.decompress(self.get_partition("ndjson", partition_key).data_file.read()).splitlines()

    def read_documents(self, partition_key=PARTITION_KEY):
        return [json.loads(line) for line in self.read_lines(partition_key)]

    def read_ids(self, partition_key=PARTITION_KEY):
        return sorted(document["_id"] for document in self.read_documents(partition_key))

    def get_check_evaluation(self, check_name):
        evaluations = self.result.get_asset_check_evaluations()
        return next(evaluation for evaluation in evaluations if evaluation.check_name == check_name)
