"""Error reporting of each sensor when polling fails."""

import json
import time

import dagster as dg
import pytest

from xfer_assets import DatastoreImport, MongoExport, MongoLoad, build_definitions
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration import catch_up
from xfer_assets.stores.mongo.connection import get_client

MISSING_BUCKET_URL = "s3://no-such-bucket"
MISSING_BUCKET_MESSAGE = "daily: Bucket 'no-such-bucket' does not exist."
SENSORS = {
    "late_data": (MongoExport, {"destination": MISSING_BUCKET_URL}),
    "backups": (DatastoreImport, {"source": MISSING_BUCKET_URL}),
    "new_files": (MongoLoad, {"source": {"path": f"{MISSING_BUCKET_URL}/{{day}}.csv"}}),
}


def evaluate_tick(component_class, settings):
    definitions = build_definitions(component_class(**component_class.build_example_attributes("daily") | settings))
    sensor = definitions.sensors[0]
    with dg.DagsterInstance.ephemeral() as instance:
        return sensor.evaluate_tick(dg.build_sensor_context(instance, definitions=definitions))


@pytest.mark.parametrize("sensor_name", SENSORS)
def test_missing_bucket_fails_the_tick_with_xfer_error_message(sensor_name, s3, monkeypatch):
    monkeypatch.setenv("DAGSTER_IS_DEV_CLI", "1")  # as under `dg dev`
    with pytest.raises(dg.DagsterError, match=MISSING_BUCKET_MESSAGE):
        evaluate_tick(*SENSORS[sensor_name])


def test_skip_message_names_the_unmatched_path(tmp_path):
    path = f"{tmp_path}/misspelt/{{day}}.csv"
    assert path in evaluate_tick(MongoLoad, {"source": {"path": path}}).skip_message


def test_stopped_mongodb_fails_every_tick(use_server, tmp_path, monkeypatch):
    monkeypatch.setattr(catch_up, "TICK_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(dg.SensorEvaluationContext, "last_tick_completion_time", time.time())
    yesterday = DailyPartition.get_today() - 1
    settings = {"start_date": yesterday.key, "destination": str(tmp_path)}
    definitions = build_definitions(MongoExport(**MongoExport.build_example_attributes("daily") | settings))

    def evaluate_with_cursor(cursor):
        context = dg.build_sensor_context(instance, cursor, definitions=definitions)
        return definitions.sensors[0].evaluate_tick(context)

    with dg.DagsterInstance.ephemeral() as instance:
        with start_mongod() as server:
            use_server(server)
            get_client("MONGO_URI").shop.orders.insert_one({"created_at": yesterday.start})
            definitions.resolve_job_def("daily_job").execute_in_process(instance=instance, partition_key=yesterday.key)
        # The first tick waits for the cached client until its timeout. The next tick is in the same interval.
        for _ in range(2):
            with pytest.raises(dg.DagsterError, match=r"daily: .*MongoDB"):
                evaluate_with_cursor(None)
        assert "are inspected every" in evaluate_with_cursor(json.dumps({"inspected_at": time.time()})).skip_message
