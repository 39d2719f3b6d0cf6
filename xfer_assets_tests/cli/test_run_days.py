"""Tests of `xfer run` with no day, with relative days, and with a directory."""

import pytest
import yaml

from xfer_assets.engine.partitions import DailyPartition

TIMEZONES = {"east": "Etc/GMT-14", "west": "Etc/GMT+12"}  # their dates always differ


@pytest.fixture
def write_export(db, tmp_path):
    db.orders.insert_one({"at": DailyPartition.get_today().start})

    def write_file(pipeline_name, date_field=None, **settings):
        source = {"database": db.name, "collection": "orders", "date_field": date_field}
        attributes = {"name": pipeline_name, "start_date": "2024-01-01", "source": source, "destination": "../../lake"}
        path = tmp_path / "defs" / pipeline_name / "defs.yaml"
        path.parent.mkdir(parents=True)
        path.write_text(yaml.safe_dump({"type": "xfer_assets.MongoExport", "attributes": attributes | settings}))
        return path

    return write_file


def list_partition_keys(tmp_path, pipeline_name, stage="raw"):
    return sorted(path.name[3:] for path in tmp_path.glob(f"lake/{pipeline_name}/{stage}/dt=*"))


@pytest.mark.parametrize(("options", "offset_days"), [((), 1), (("--day", "yesterday"), 1), (("--day", "today"), 0)])
def test_relative_day_uses_the_time_zone_of_each_pipeline(run_xfer, write_export, tmp_path, options, offset_days):
    for pipeline_name, timezone in TIMEZONES.items():
        write_export(pipeline_name, "at", timezone=timezone)
    assert run_xfer("run", tmp_path / "defs", *options).exit_code == 0
    for pipeline_name, timezone in TIMEZONES.items():
        assert list_partition_keys(tmp_path, pipeline_name) == [(DailyPartition.get_today(timezone) - offset_days).key]


def test_directory_run_skips_other_yaml_and_future_pipelines(run_xfer, write_export, tmp_path):
    today = DailyPartition.get_today()
    write_export("snapshot")
    write_export("future", "at", start_date=today.key)
    write_export("venv").with_name("pyvenv.cfg").touch()
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    (tmp_path / "dbt.yaml").write_text("{type: dagster_dbt.DbtProjectComponent, attributes: {}}")
    command_result = run_xfer("run", tmp_path)
    assert command_result.exit_code == 0 and command_result.output.count("nothing to do") == 2
    assert [path.name for path in (tmp_path / "lake").iterdir()] == ["snapshot"]
    assert list_partition_keys(tmp_path, "snapshot") == [today.key]

    (tmp_path / "typo.yaml").write_text("{type: MongoExport, attributes: {}}")
    assert "typo.yaml:1: Unknown type 'MongoExport'" in run_xfer("run", tmp_path).output


def test_range_skips_past_days_of_an_undated_source(run_xfer, write_export, tmp_path):
    today, pipeline_file = DailyPartition.get_today(), write_export("snapshot")
    command_result = run_xfer("run", pipeline_file, "--from", today - 2, "--to", "today")
    assert command_result.exit_code == 0 and command_result.output.count("skipped 2 past days") == 2
    assert list_partition_keys(tmp_path, "snapshot") == [today.key]
    command_result = run_xfer("run", pipeline_file, "--day", "yesterday")
    assert command_result.exit_code == 1 and "not date-partitioned" in command_result.output


def test_missing_option_derives_past_days_from_stored_snapshots(run_xfer, write_export, tmp_path, monkeypatch):
    today, pipeline_file = DailyPartition.get_today(), write_export("snapshot")
    with monkeypatch.context() as patcher:
        patcher.setattr(DailyPartition, "get_today", lambda timezone="UTC": today - 1)
        assert run_xfer("run", pipeline_file, "--select", "snapshot/raw").exit_code == 0
    assert run_xfer("run", pipeline_file, "--from", today - 3, "--to", "yesterday", "--missing").exit_code == 0
    assert list_partition_keys(tmp_path, "snapshot", "ndjson") == [(today - 1).key]


def test_invalid_relative_days_are_rejected(run_xfer, write_export):
    pipeline_file = write_export("orders", "at")
    assert "is not today, yesterday or a date" in run_xfer("run", pipeline_file, "--day", "tomorrow").output
    assert "is before the start date" in run_xfer("run", pipeline_file, "--from", "today", "--to", "yesterday").output
