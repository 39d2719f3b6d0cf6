"""Benchmark of writing a report collection as CSV, against mongoexport, which requires an explicit column list."""

import csv
import random
import sys
from datetime import datetime
from functools import partial
from pathlib import Path

from benchmarks import shapes
from benchmarks.harness import (
    BenchmarkOptions,
    assert_outputs_equal,
    build_mongo_tool_command,
    measure_command,
    print_measurements,
)
from benchmarks.orders import SOURCE_NAMESPACE, build_run_command, run_cases
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.demo.servers.process import Server, override_environment
from xfer_assets.engine.documents import Document

_rng = random.Random(0)
_AGGREGATE_OUT_SCRIPT = """
import datetime, os, pymongo
date_range = {"$gte": datetime.datetime(2024, 3, 1), "$lt": datetime.datetime(2024, 3, 2)}
stages = [{"$match": {"created_at": date_range}}, {"$out": {"db": "xfer_reports", "coll": "baseline"}}]
pymongo.MongoClient(os.environ["MONGO_URI"]).bench.orders.aggregate(stages)
"""


def build_sales_document() -> Document:
    """Return a document of six fields. `generate_batches` adds `_id` and `created_at`, for eight columns."""
    return {
        "customer": f"Customer {_rng.randrange(10**6)}",
        "country": _rng.choice(["DE", "JP", "BR", "US"]),
        "product": _rng.choice(["Desk", "Chair, oak", "Lamp", "Shelf", "Sofa"]),
        "quantity": _rng.randint(1, 20),
        "revenue": round(_rng.random() * 1000, 2),
        "paid": _rng.random() < 0.9,
    }


CASES = {
    "8 columns": (build_sales_document, 3_000_000),
    "27 columns": (shapes.build_flat_document, 500_000),
    "edge case: nested": (shapes.build_nested_document, 300_000),
    "edge case: 2,000 fields": (shapes.build_wide_document, 5000),
    "edge case: all dates": (shapes.build_date_document, 200_000),
    "edge case: 15 MB documents": (shapes.build_large_document, 20),
}


def main(options: BenchmarkOptions) -> None:
    csv.field_size_limit(sys.maxsize)
    run_cases(CASES, options, _compare_with_baseline)


def _compare_with_baseline(title: str, directory: Path, options: BenchmarkOptions, mongo_server: Server) -> None:
    mail_settings = {"sender": "reports@example.com", "to": "finance@example.com"}
    run_command = [*build_run_command("MongoReport", directory, mail=mail_settings), "--select"]

    def drop_report_database() -> None:
        SOURCE_NAMESPACE.db.client.drop_database("xfer_reports")
        SOURCE_NAMESPACE.db.client.admin.command("fsync")

    aggregate_measurement = measure_command(
        [sys.executable, "-c", _AGGREGATE_OUT_SCRIPT], setup=drop_report_database, servers=[mongo_server]
    )
    collection_measurement = measure_command(
        [*run_command, "day/collection"], setup=drop_report_database, servers=[mongo_server]
    )
    SOURCE_NAMESPACE.db.client.admin.command("fsync")
    xfer_measurement = measure_command(
        [*run_command, "day/csv"], repeat_count=options.repeat_count, servers=[mongo_server]
    )

    xfer_csv_path, baseline_csv_path = directory / "day/csv/dt=2024-03-01/day.csv", directory / "baseline.csv"
    with xfer_csv_path.open(encoding="utf-8-sig") as lines:
        (directory / "columns").write_text("\n".join(next(csv.reader(lines))))
    baseline_measurement = measure_command(
        f"{build_mongo_tool_command('mongoexport')} -d xfer_reports "
        f"-c day_20240301 --type csv --fieldFile {directory}/columns -o {baseline_csv_path}",
        repeat_count=options.repeat_count,
        servers=[mongo_server],
    )
    with (
        xfer_csv_path.open(encoding="utf-8-sig", newline="") as xfer_file,
        baseline_csv_path.open(newline="") as baseline_file,
    ):
        for row_index, row_pair in enumerate(zip(csv.reader(xfer_file), csv.reader(baseline_file), strict=True)):
            if row_index % 100 < 2:
                assert_outputs_equal(f"row {row_index}", *([*map(_normalize_field, row)] for row in row_pair))
    print_measurements(f"report, {title}", xfer_measurement, mongoexport=baseline_measurement)
    print_measurements(
        "  upstream `collection` asset, including column inference",
        collection_measurement,
        pymongo_and_out=aggregate_measurement,
    )
    with start_mailpit() as mail_server, override_environment(mail_server):
        delete_mail_record = partial((xfer_csv_path.parent / "_mail.json").unlink, missing_ok=True)
        print_measurements(
            "  downstream `mail` asset",
            measure_command([*run_command, "day/mail"], setup=delete_mail_record, servers=[mail_server]),
        )


def _normalize_field(field: str) -> object:
    """Normalize `field`: the two tools format ids, numbers, dates and the Extended JSON of arrays differently."""
    field = field.removeprefix("ObjectId(").rstrip(")")
    for parse_value in (float, datetime.fromisoformat):
        try:
            return repr(parse_value(field))
        except ValueError:
            pass
    return field.count('":') if field[:1] == "[" else field
