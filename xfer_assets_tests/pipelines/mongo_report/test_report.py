import csv
import io
import json
import threading
from datetime import UTC, datetime, timedelta
from urllib.request import urlopen

import dagster as dg
import pytest
from bson import ObjectId, Timestamp
from pymongo.database import Database

from xfer_assets import DatastoreImport, MongoExport, MongoReport, XferError, build_definitions
from xfer_assets.datasets import ordered_collection
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan, Stream
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.orchestration.outputs import RANGE_END_TAG, RANGE_START_TAG
from xfer_assets.pipelines.mongo_report import plan as plan_module
from xfer_assets.stores.mongo.connection import Namespace
from xfer_assets.stores.mongo.range_shard import RangeShard
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.support.docs import extract_code_blocks

PARTITION_KEY = "2024-03-01"
NOON_UTC = datetime(2024, 3, 1, 12, tzinfo=UTC)
MAIL_SETTINGS = {"sender": '"Büro, Köln" <reports@example.com>', "to": ["finance@example.com"]}
DATA_FIELDS_PIPELINE = [{"$project": {"_id": 0, "at": 0}}]


@pytest.fixture(scope="module")
def mail_server():
    with start_mailpit("--smtp-allowed-recipients", "@example.com$", "--max-message-size", 1) as server:
        yield server


@pytest.fixture
def inbox(mail_server, use_server):
    use_server(mail_server).delete_messages()
    return mail_server


@pytest.fixture
def settings(db, tmp_path):
    return {
        "name": "revenue",
        "start_date": "2024-01-01",
        "source": {"database": db.name, "collection": "orders", "date_field": "at"},
        "database": db.name,
        "destination": str(tmp_path),
        "pipeline": DATA_FIELDS_PIPELINE,
    }


@pytest.fixture
def run_report(settings, write_pipeline_file, run_xfer):
    def run_report(*arguments, expect_success=True, **overrides):
        pipeline_file = write_pipeline_file(("MongoReport", settings | overrides))
        cli_result = run_xfer(
            "run", pipeline_file, *(() if "--from" in arguments else ("--day", PARTITION_KEY)), *arguments
        )
        assert (cli_result.exit_code == 0) == expect_success, cli_result.output
        return cli_result.output

    return run_report


@pytest.fixture
def read_csv_bytes(tmp_path):
    def read_bytes(partition_key=PARTITION_KEY, report_name="revenue"):
        return (tmp_path / report_name / "csv" / f"dt={partition_key}" / f"{report_name}.csv").read_bytes()

    return read_bytes


def insert_orders(db, *documents, day_offset=0):
    db.orders.insert_many({"at": NOON_UTC + timedelta(day_offset), **document} for document in documents)


def parse_csv(csv_bytes):
    return list(csv.reader(io.StringIO(csv_bytes.decode("utf-8-sig"), newline="")))


def test_partition_is_aggregated_stored_and_mailed(db, run_report, read_csv_bytes, inbox, run_xfer, tmp_path):
    insert_orders(db, {"c": "DE", "n": 2}, {"c": "<b>JP", "n": 7}, {"c": "DE", "n": 3})
    insert_orders(db, {"c": "DE", "n": 100}, day_offset=1)
    pipeline = [{"$group": {"_id": "$c", "revenue": {"$sum": "$n"}}}, {"$sort": {"revenue": -1}}]
    assert "sent to finance@example.com, attached" in run_report(pipeline=pipeline, mail=MAIL_SETTINGS)
    assert list(db.revenue_20240301.find()) == [{"_id": "<b>JP", "revenue": 7}, {"_id": "DE", "revenue": 5}]
    assert read_csv_bytes() == b"\xef\xbb\xbf_id,revenue\r\n<b>JP,7\r\nDE,5\r\n"
    (message,) = inbox.fetch_messages()
    assert (message["Subject"], message["To"]) == (f"revenue for {PARTITION_KEY}", "finance@example.com")
    assert message["From"] == MAIL_SETTINGS["sender"]
    (attachment,) = message.iter_attachments()
    assert attachment.get_filename() == f"revenue_{PARTITION_KEY}.csv"
    assert attachment.get_payload(decode=True) == read_csv_bytes()
    assert ">&lt;b&gt;JP</td>" in message.get_body(["html"]).get_content()
    assert run_xfer("verify", tmp_path / "revenue").exit_code == 0


def test_correction_is_sent_only_to_previous_recipients(db, run_report, inbox, tmp_path):
    insert_orders(db, {"n": 1})
    run_report(mail=MAIL_SETTINGS)
    inbox.delete_messages()
    insert_orders(db, {"n": 2})
    run_report(mail=MAIL_SETTINGS | {"cc": ["new@example.com"]})
    bodies = {message["Subject"]: message.get_body(["plain"]).get_content() for message in inbox.fetch_messages()}
    assert {subject: "replaces the report" in body for subject, body in bodies.items()} == {
        f"revenue for {PARTITION_KEY}": False,
        f"Correction: revenue for {PARTITION_KEY}": True,
    }
    delivery_log = json.loads(next(tmp_path.rglob("_mail.json")).read_text())
    assert [delivery["to"] for delivery in delivery_log["sent"][1:]] == [["new@example.com"], ["finance@example.com"]]


def test_field_only_in_last_row_is_included_in_columns(db, run_report, read_csv_bytes, force_worker_pool, monkeypatch):
    monkeypatch.setattr(ordered_collection, "_READ_BATCH_BYTES", 5000)
    insert_orders(db, *({"n": index} for index in range(1, 5000)), {"n": 0, "refund": {"sum": 5}})
    run_report(pipeline=[{"$sort": {"n": -1}}, *DATA_FIELDS_PIPELINE], speed={"workers": 2})
    expected = [[str(index), ""] for index in range(4999, 0, -1)]
    assert parse_csv(read_csv_bytes()) == [["n", "refund.sum"], *expected, ["0", "5"]]


def test_last_insert_uses_majority_write_concern(db, run_report, monkeypatch):
    insert_orders(db, *({"n": index} for index in range(25)))
    write_concerns, run_command = [], Database.command

    def record_command(database, command, *arguments, **options):
        if isinstance(command, dict) and "insert" in command:
            write_concerns.append(command["writeConcern"]["w"])
        return run_command(database, command, *arguments, **options)

    monkeypatch.setattr(Database, "command", record_command)
    monkeypatch.setattr(plan_module, "_BATCH_ROWS", 10)
    run_report()
    assert write_concerns == [1, 1, "majority"]


def test_missing_field_is_empty_and_unknown_column_warns(db, run_report, read_csv_bytes):
    insert_orders(db, {"a": 1, "c": 3})
    assert "No row has 'b'" in run_report(columns=["a", "b", "c"])
    assert read_csv_bytes().endswith(b"a,b,c\r\n1,,3\r\n")


def test_csv_escapes_formulas_and_formats_bson_values(db, run_report, read_csv_bytes):
    object_id = ObjectId()
    formula_fields = {"=f": "=1+1", "p": "+cmd", "t": "@x", "n": -5}
    insert_orders(db, formula_fields | {"x": 12345678.9, "id": object_id, "on": NOON_UTC, "items": [{"sku": 1}]})
    run_report()
    assert parse_csv(read_csv_bytes()) == [
        ["'=f", "p", "t", "n", "x", "id", "on", "items"],
        ["'=1+1", "'+cmd", "'@x", "-5", "12345678.9", str(object_id), f"{PARTITION_KEY}T12:00:00Z", '[{"sku":1}]'],
    ]


@pytest.mark.parametrize(
    ("stages", "expected"),
    [
        ([{"$unwind": "$v"}], [["7", "3"], ["7", "1"], ["8", "2"]]),
        ([{"$set": {"_id": "$v"}}], [["[3,1]", "[3,1]"], ["[2]", "[2]"]]),
        ([{"$set": {"_id": {"$cond": [{"$eq": ["$_id", 8]}, "$$REMOVE", "$_id"]}}}], [["7", "[3,1]"], ["", "[2]"]]),
        ([{"$replaceWith": {"v": "$v", "_id": 1}}], [["1", "[3,1]"], ["1", "[2]"]]),
        ([{"$replaceWith": {"v": "$v", "_id": "$_id"}}], [["7", "[3,1]"], ["8", "[2]"]]),
    ],
    ids=["duplicate_id", "array_id", "missing_id", "duplicate_id_as_last_field", "id_as_last_field"],
)
def test_rows_preserve_invalid_or_duplicate_ids(db, run_report, read_csv_bytes, stages, expected):
    insert_orders(db, {"_id": 7, "v": [3, 1]}, {"_id": 8, "v": [2]})
    run_report(pipeline=[*stages, {"$unset": "at"}])
    assert parse_csv(read_csv_bytes()) == [["_id", "v"], *expected]


def test_pipeline_starting_with_text_search_succeeds(db, run_report, read_csv_bytes):
    db.orders.create_index([("note", "text")])
    insert_orders(db, {"note": "red kettle"}, {"note": "blue pan"})
    insert_orders(db, {"note": "old kettle"}, day_offset=5)
    run_report(pipeline=[{"$match": {"$text": {"$search": "kettle"}}}, *DATA_FIELDS_PIPELINE])
    assert parse_csv(read_csv_bytes()) == [["note"], ["red kettle"]]


def test_empty_partition_is_mailed_and_invalid_source_fails(db, run_report, read_csv_bytes, inbox, settings):
    insert_orders(db, {"n": 1}, day_offset=5)
    run_report(mail=MAIL_SETTINGS)
    assert parse_csv(read_csv_bytes()) == []
    assert "has 0 rows" in inbox.fetch_messages()[0].get_body(["plain"]).get_content()
    source = settings["source"]
    assert "Did you mean 'orders'" in run_report(expect_success=False, source=source | {"collection": "ordres"})
    assert "has a date in 'n'" in run_report(expect_success=False, source=source | {"date_field": "n"})
    assert "$grup" in run_report(expect_success=False, pipeline=[{"$grup": {}}])


def test_pipeline_receives_window_and_partition_bounds(db, run_report, read_csv_bytes):
    for day_offset in (-3, -2, -1, 0, 1):
        insert_orders(db, {"n": day_offset}, day_offset=day_offset)
    match_stage = {"$match": {"at": {"$gte": "$$window_start", "$lt": "$$day_start"}}}
    project_stage = {"$project": {"_id": 0, "n": 1, "day": "{day}", "end": "$$day_end"}}
    run_report(pipeline=[match_stage, project_stage], window_days=3, timezone="Asia/Tokyo")
    assert parse_csv(read_csv_bytes())[1:] == [
        [day_offset, PARTITION_KEY, f"{PARTITION_KEY}T15:00:00Z"] for day_offset in ("-2", "-1")
    ]
    assert "'$$day_start'" in run_report(expect_success=False, pipeline=[{"$match": {"at": "$$day_strat"}}])


def test_missing_option_rebuilds_partition_materialized_while_open(db, run_report, read_csv_bytes, monkeypatch):
    insert_orders(db, {"n": 1})
    with monkeypatch.context() as patch:
        patch.setattr(DailyPartition, "is_closed", False)
        run_report()
    insert_orders(db, {"n": 2})
    run_report("--missing")
    assert parse_csv(read_csv_bytes()) == [["n"], ["1"], ["2"]]


def test_chained_reports_use_their_own_start_dates(db, settings, write_pipeline_file, run_xfer, read_csv_bytes):
    for day_offset in range(4):
        insert_orders(db, {"v": [day_offset, 10]}, day_offset=day_offset)
    upstream_settings = settings | {"start_date": PARTITION_KEY, "timezone": "Asia/Tokyo"}
    upstream_settings["pipeline"] = [{"$unwind": "$v"}]
    group_stage = {"$group": {"_id": None, "sum": {"$sum": "$v"}, "orders": {"$addToSet": "$_id"}}}
    downstream_settings = settings | {"name": "week", "start_date": "2024-03-02", "window_days": 3}
    downstream_settings["source"] = "revenue/collection"
    downstream_settings["pipeline"] = [group_stage, {"$project": {"_id": 0, "sum": 1, "n": {"$size": "$orders"}}}]
    pipeline_file = write_pipeline_file(("MongoReport", downstream_settings), ("MongoReport", upstream_settings))
    cli_result = run_xfer("run", pipeline_file, "--from", PARTITION_KEY, "--to", "2024-03-04")
    assert cli_result.exit_code == 0, cli_result.output
    assert "week_20240301" not in db.list_collection_names()
    actual_rows = [parse_csv(read_csv_bytes(f"2024-03-0{day_of_month}", "week"))[1] for day_of_month in (2, 3, 4)]
    assert actual_rows == [["21", "2"], ["33", "3"], ["36", "3"]]
    assert (
        "before the start_date of week"
        in run_xfer("run", pipeline_file, "--day", PARTITION_KEY, "--select=week").output
    )

    db.revenue_20240303.drop()
    cli_result = run_xfer("run", pipeline_file, "--day", "2024-03-04", "--select=week")
    assert f"no committed manifest in {db.name}.revenue_20240303" in cli_result.output

    definitions = build_definitions(*load_pipelines(pipeline_file))
    assert [schedule.name for schedule in definitions.schedules] == ["revenue_daily"]
    job = definitions.resolve_job_def("revenue_job")
    events = job.execute_in_process(partition_key=PARTITION_KEY).get_asset_materialization_events()
    assert {event.asset_key.path[0] for event in events} == {"revenue"}
    job.execute_in_process(tags={RANGE_START_TAG: PARTITION_KEY, RANGE_END_TAG: "2024-03-02"})
    assert "week_20240301" not in db.list_collection_names()


@pytest.mark.parametrize("stage", ["csv", "mail"])
def test_selected_stage_skips_partitions_before_start_date(settings, inbox, stage):
    overrides = {"name": "week", "source": "revenue/collection", "start_date": "2024-04-01", "columns": ["n"]}
    report = MongoReport(**settings | overrides, mail=MAIL_SETTINGS)
    job = build_definitions(MongoReport(**settings), report).resolve_job_def("week_job")
    range_tags = {RANGE_START_TAG: PARTITION_KEY, RANGE_END_TAG: "2024-03-02"}
    for run_options in ({"partition_key": PARTITION_KEY}, {"tags": range_tags}):
        job_result = job.execute_in_process(asset_selection=[report.asset_key(stage)], **run_options)
        assert job_result.get_asset_materialization_events() == []


def test_report_on_import_shares_its_partitions(db, settings, read_csv_bytes, tmp_path):
    import_pipeline = DatastoreImport(
        name="tracking",
        start_date="2024-02-01",
        timezone="Europe/Berlin",
        source=str(tmp_path),
        destination={"database": db.name},
    )
    insert_orders(db, {"n": 4})
    plan = ReadPlan([RangeShard(Namespace("MONGO_URI", db.name, "orders"), [])])
    import_pipeline.get_collection_io_manager("entities", {}).write(
        DailyPartition.from_key(PARTITION_KEY), plan, ProgressTracker(ExecutionLimits())
    )
    report = MongoReport(**settings | {"source": "tracking/entities"})
    definitions = build_definitions(report, import_pipeline)
    assert definitions.resolve_assets_def(report.asset_key("csv")).partitions_def == import_pipeline.partitions
    job_result = definitions.resolve_job_def("revenue_job").execute_in_process(partition_key=PARTITION_KEY)
    assert parse_csv(read_csv_bytes()) == [["n"], ["4"]]
    (materialization,) = job_result.asset_materializations_for_node("revenue__csv")
    assert materialization.metadata["preview"].records == [dg.TableRecord({"n": "4"})]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"source": "ordrs/raw"}, "Did you mean 'orders'"),
        ({"source": "orders/raw"}, "source: {database"),
        ({"source": "revenue/collection"}, "forms a dependency cycle"),
        ({"source": "daily/csv"}, "Use daily/collection"),
        ({"source": "daily/collection", "timezone": "Asia/Tokyo"}, "Remove its `timezone`"),
        ({"pipeline": [{"$out": "x"}]}, "must be read-only"),
        ({"source": {"database": "a", "collection": "b"}, "window_days": 2}, "`window_days`=2 requires a `date_field`"),
        ({"mail": MAIL_SETTINGS | {"to": "a@example.com, b@example.com"}}, "one email address"),
        ({"mail": MAIL_SETTINGS | {"sender": "a@example.com\r\nBcc: b@example.com"}}, "one email address"),
        ({"decimal_mark": ","}, "delimiter"),
    ],
)
def test_invalid_settings_raise_descriptive_error(settings, tmp_path, overrides, message):
    shared_settings = {key: settings[key] for key in ("start_date", "source", "destination")}
    other_pipelines = MongoExport(name="orders", **shared_settings), MongoReport(name="daily", **shared_settings)
    with pytest.raises(XferError, match=message):
        build_definitions(MongoReport.from_attributes(settings | overrides, tmp_path), *other_pipelines)


def test_modified_collection_fails_csv_and_preserves_previous_file(db, run_report, read_csv_bytes):
    insert_orders(db, {"n": 1, "t": Timestamp(1, 1)}, {"n": 2})
    run_report()
    previous_csv = read_csv_bytes()
    db.revenue_20240301.update_one({"n": 2}, {"$set": {"new": 1}})
    assert "does not match the CRC-32" in run_report("--select=revenue/csv", expect_success=False)
    assert read_csv_bytes() == previous_csv


def test_closed_connection_neither_drops_nor_duplicates_rows(db, settings, monkeypatch):
    monkeypatch.setattr(ordered_collection, "_READ_BATCH_BYTES", 1000)
    insert_orders(db, *({"n": index} for index in range(500)))
    io_manager = MongoReport(**settings).get_collection_io_manager("collection", {})
    partition = DailyPartition.from_key(PARTITION_KEY)

    def close_connection_on_command(command):
        fail_point_options = {"failCommands": [command], "closeConnection": True, "appName": "xfer-assets"}
        db.client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fail_point_options)

    close_connection_on_command("getMore")
    source = RangeShard(Namespace("MONGO_URI", db.name, "orders"), DATA_FIELDS_PIPELINE, batch_row_count=100)
    io_manager.write(partition, ReadPlan([source]), ProgressTracker(ExecutionLimits()))
    actual_rows = []
    for row in Stream([partition], io_manager.read):
        actual_rows.append(row)
        if row["n"] == 200:
            close_connection_on_command("getMore")
    assert actual_rows == [{"n": index} for index in range(500)]


def test_identical_rows_are_mailed_once_per_recipient(db, run_report, inbox):
    insert_orders(db, {"a": 1}, {"b": 2})
    run_report(mail=MAIL_SETTINGS)
    reordered_pipeline = [{"$sort": {"b": -1}}, *DATA_FIELDS_PIPELINE]
    assert "already sent" in run_report("--allow-shrink", mail=MAIL_SETTINGS, pipeline=reordered_pipeline)
    assert "already sent" in run_report("--allow-shrink", mail=MAIL_SETTINGS)
    assert len(inbox.fetch_messages()) == 1
    mail_with_cc = MAIL_SETTINGS | {"cc": ["ann@example.com", "bob@example.org"]}
    assert "rejected bob@example.org" in run_report(expect_success=False, mail=mail_with_cc)
    assert "already sent" in run_report(mail=MAIL_SETTINGS | {"cc": "Ann@example.com"})
    assert len(inbox.fetch_messages()) == 2
    insert_orders(db, {"a": 5})
    assert "sent to finance" in run_report(mail=MAIL_SETTINGS)


def test_range_sends_mail_only_with_send_mail_option(db, run_report, inbox):
    insert_orders(db, {"a": 1})
    range_options = ["--from", PARTITION_KEY, "--to", "2024-03-02"]
    assert "ok 2 days  not sent: a backfill" in run_report(*range_options, mail=MAIL_SETTINGS)
    assert inbox.fetch_messages() == []
    output = run_report(*range_options, "--missing", "--send-mail", mail=MAIL_SETTINGS)
    assert output.count("nothing to do") == 2
    assert len(inbox.fetch_messages()) == 2
    assert run_report(*range_options, "--missing", mail=MAIL_SETTINGS).count("nothing to do") == 3


@pytest.mark.parametrize("tag", ["dagster/backfill", "xfer/backfill"])
def test_backfill_partition_sends_mail_only_with_send_mail_config(db, settings, inbox, tag):
    insert_orders(db, {"a": 1})
    job = build_definitions(MongoReport(**settings, mail=MAIL_SETTINGS)).resolve_job_def("revenue_job")
    job.execute_in_process(partition_key=PARTITION_KEY, tags={tag: "x"})
    assert inbox.fetch_messages() == []
    send_mail_config = dg.RunConfig(ops={"revenue__mail": {"config": {"send_mail": True}}})
    job.execute_in_process(send_mail_config, partition_key=PARTITION_KEY, tags={tag: "x"})
    assert len(inbox.fetch_messages()) == 1


@pytest.mark.parametrize(
    ("size_bytes", "attach_megabytes"), [(2000, 0.001), (1_200_000, 10)], ids=["client_limit", "server_limit"]
)
def test_oversized_csv_is_sent_as_link(db, run_report, inbox, s3, size_bytes, attach_megabytes):
    insert_orders(db, {"text": "x" * size_bytes})
    assert "as a link" in run_report(mail=MAIL_SETTINGS | {"attach_megabytes": attach_megabytes}, destination=s3)
    (message,) = inbox.fetch_messages()
    assert not list(message.iter_attachments())
    with urlopen(message.get_body(["plain"]).get_content().split()[-1]) as response:
        assert response.read().endswith(b"text\r\n" + b"x" * size_bytes + b"\r\n")


def test_concurrent_runs_send_one_mail_and_stale_lease_expires(
    db, run_report, settings, inbox, destination, monkeypatch
):
    insert_orders(db, {"a": 1})
    run_report(destination=destination)
    report = MongoReport(**settings | {"destination": destination, "mail": MAIL_SETTINGS})
    mailer = build_definitions(report).resources[report.get_io_manager_key("mail")]
    threads = [
        threading.Thread(target=mailer.send_report, args=[DailyPartition.from_key(PARTITION_KEY)]) for _ in range(3)
    ]
    for thread_method in (threading.Thread.start, threading.Thread.join):
        list(map(thread_method, threads))
    assert len(inbox.fetch_messages()) == 1

    remote_holder = {"token": "terminated-run", "pipeline": "revenue", "machine": "remote/1", "pid": 1}
    assert mailer.state_store.compare_and_set("lease", mailer.state_store.get_state("lease")[0], remote_holder)
    monkeypatch.setattr("xfer_assets.datasets.lease.LEASE_TIMEOUT_SECONDS", 0.5)
    mailer.send_report(DailyPartition.from_key(PARTITION_KEY))
    assert mailer.state_store.get_state("lease")[1] == {}


def test_documented_examples_succeed(db, s3, inbox, run_xfer, tmp_path):
    partition = DailyPartition.get_today() - 1
    db.orders.insert_one({"created_at": partition.start, "customer": {"country": "DE"}, "total": 5})
    example_yaml = "---\n".join(extract_code_blocks("docs/mongo-report.md"))
    for documented_value, test_value in {"shop": db.name, "reporting": db.name, "s3://lake": s3}.items():
        example_yaml = example_yaml.replace(f": {documented_value}", f": {test_value}")
    (tmp_path / "examples.yaml").write_text(example_yaml.replace("2026-12-01", partition.key))
    cli_result = run_xfer("run", tmp_path / "examples.yaml", "--day", partition)
    assert cli_result.exit_code == 0, cli_result.output
    (attachment,) = inbox.fetch_messages()[0].iter_attachments()
    assert parse_csv(attachment.get_payload(decode=True))[1] == ["DE", "5", "1"]
    weekly_csv_path = parse_location(s3) / f"reports/revenue_week/csv/dt={partition}/revenue_week.csv"
    assert parse_csv(weekly_csv_path.read())[1] == ["DE", "5", partition.key]
