"""Tests of the `parquet` asset, from MongoDB to query engines."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from threading import Barrier

import dagster as dg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from bson import Decimal128

from xfer_assets import MongoExport, MongoReport, Stream, build_definitions
from xfer_assets.codec.column_types import ColumnType, Field
from xfer_assets.codec.type_inference import FieldStatistics
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.datasets.schema_store import SchemaStore
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker
from xfer_assets.engine.stream import ReadPlan
from xfer_assets.errors import CorruptPartitionError, XferError
from xfer_assets.formats import parquet
from xfer_assets.io_managers.parquet import ParquetIOManager
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.io_managers.test_dataframes import DocumentShard
from xfer_assets_tests.support.docs import extract_code_blocks
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness

FIRST_PARTITION = DailyPartition.from_key(PARTITION_KEY)
PARQUET_ONLY = {"outputs": ["parquet"]}


@pytest.fixture
def export(db, tmp_path):
    return ExportHarness(db, tmp_path / "out")


def insert_documents(db, day_index, *documents):
    db.orders.insert_many({"at": NOON_UTC + timedelta(days=day_index), **document} for document in documents)


def read_table(export, day_index=0):
    file_bytes = export.get_partition("parquet", (FIRST_PARTITION + day_index).key).data_file.read()
    return pq.ParquetFile(io.BytesIO(file_bytes)).read()


def write_shards(io_manager, shards):
    plan = ReadPlan(list(map(DocumentShard, shards)), 1 << 20)
    return io_manager.write(FIRST_PARTITION, plan, ProgressTracker(ExecutionLimits(1)))


def test_export_writes_one_verified_file_and_reports_its_columns(db, destination, force_worker_pool, run_xfer):
    insert_documents(db, 0, *({"_id": index, "n": "n/a" if index == 7 else index} for index in range(200)))
    export = ExportHarness(db, destination).run_job(PARTITION_KEY, (FIRST_PARTITION + 1).key, **PARQUET_ONLY)
    assert read_table(export).slice(7, 1).to_pylist() == [
        {"_id": 7, "at": NOON_UTC, "n": None, "_rescued": '{"n":"n/a"}'}
    ]
    assert read_table(export, 1).schema == read_table(export).schema
    assert [path.name for path in (parse_location(destination) / "orders").list_directory()[1]] == ["parquet", "raw"]
    assert export.get_partition("parquet").data_file.location.name == "orders.parquet"
    check_evaluation = export.get_check_evaluation("no_rescued_values")
    assert not check_evaluation.passed and "1 in `n`, such as _id `7`" in check_evaluation.description
    assert export.get_check_evaluation("no_schema_drift").passed
    metadata = export.result.asset_materializations_for_node("orders__parquet")[0].metadata
    columns = {column.name: column.type for column in metadata["dagster/column_schema"].value.columns}
    assert columns == {"_id": "long", "at": "date", "n": "long"}
    verify_result = run_xfer("verify", f"{destination}/orders")
    assert verify_result.exit_code == 0 and f"parquet {FIRST_PARTITION}  ok 200 rows" in verify_result.output


def test_partition_is_stale_after_type_or_pin_change_but_not_after_new_column(export, run_xfer, write_pipeline_file):
    def read_stale_reasons(**settings):
        attributes = export.build_attributes(start_date=PARTITION_KEY, **PARQUET_ONLY, **settings)
        output = run_xfer("status", write_pipeline_file(("MongoExport", attributes)), "--json").stdout
        return [line for line in json.dumps(json.loads(output), indent=0).splitlines() if "type of column" in line]

    for day_index, document in enumerate([{"n": 1}, {"n": 2, "note": "a"}, {"n": 0.5}]):
        insert_documents(export.db, day_index, document)
    export.run_job(**PARQUET_ONLY).run_job((FIRST_PARTITION + 1).key, **PARQUET_ONLY)
    assert export.get_check_evaluation("no_schema_drift").description == "New columns: `note`."
    assert read_stale_reasons() == []
    assert read_stale_reasons(schema={"n": "json"}) == ['"the type of column `n` was long, and is now json"']
    export.run_job((FIRST_PARTITION + 2).key, **PARQUET_ONLY)
    assert "`n` was long, and is now double" in export.get_check_evaluation("no_schema_drift").description
    assert read_stale_reasons() == ['"the type of column `n` was long, and is now double"']
    path = write_pipeline_file(("MongoExport", export.build_attributes(**PARQUET_ONLY)))
    assert run_xfer("run", path, "--from", FIRST_PARTITION, "--to", FIRST_PARTITION + 2, "--missing").exit_code == 0
    assert [read_table(export, index)["n"].type for index in range(3)] == [pa.float64()] * 3


def test_added_output_is_built_from_raw_and_verified_within_its_own_range(export, run_xfer, monkeypatch):
    for day_index in range(5):
        insert_documents(export.db, day_index, {"n": day_index})
    export.run_job(PARTITION_KEY, (FIRST_PARTITION + 4).key)
    monkeypatch.delenv("MONGO_URI")
    job = export.create_definitions(outputs=["ndjson", "parquet"]).resolve_job_def("orders_job")
    root = Path(export.destination, "orders")

    def build_and_verify(day_index):
        selection = [dg.AssetKey(["orders", "parquet"])]
        job.execute_in_process(partition_key=(FIRST_PARTITION + day_index).key, asset_selection=selection)
        return [line for line in run_xfer("verify", root).stdout.splitlines() if "BAD" in line]

    assert build_and_verify(1) == []
    assert read_table(export, 1)["n"].to_pylist() == [1]
    assert run_xfer("verify", root, "--day", FIRST_PARTITION).exit_code == 0
    assert build_and_verify(3) == [f"parquet {FIRST_PARTITION + 2}  BAD missing: the data file is missing"]


def test_missing_raw_is_not_rebuilt_with_fewer_rows_than_parquet(export, run_xfer):
    insert_documents(export.db, 0, {"_id": 1}, {"_id": 2})
    export.run_job(**PARQUET_ONLY)
    shutil.rmtree(Path(export.destination, "orders/raw"))
    assert f"raw {FIRST_PARTITION}  BAD missing" in run_xfer("verify", Path(export.destination, "orders")).output
    export.db.orders.delete_one({"_id": 1})
    export.assert_run_fails(r"`raw` is missing.*parquet/dt=2024-03-01 has 2", **PARQUET_ONLY)


def test_row_groups_have_statistics_and_checksums(tmp_path, monkeypatch, run_xfer):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 1000)
    documents = [{"n": index} for index in range(399)] + [{"n": 0.5, "late": {"a": [True]}}]
    io_manager = ParquetIOManager(Dataset(parse_location(f"{tmp_path}/orders/parquet")))
    path = Path(write_shards(io_manager, [documents[index : index + 100] for index in range(0, 400, 100)]).location)
    metadata = pq.read_metadata(path)
    column_chunks = [metadata.row_group(index).column(0) for index in range(metadata.num_row_groups)]
    assert [(chunk.compression, chunk.statistics.max) for chunk in column_chunks] == [
        ("ZSTD", number) for number in (99, 199, 299, 398)
    ]
    assert list(Stream([FIRST_PARTITION], io_manager.read)) == documents
    assert run_xfer("verify", tmp_path / "orders").exit_code == 0

    file_bytes = bytearray(path.read_bytes())
    file_bytes[column_chunks[3].dictionary_page_offset - 1] ^= 1
    path.write_bytes(file_bytes)
    with pytest.raises(CorruptPartitionError, match="checksum"):
        io_manager.open_record_batch_reader(Stream([FIRST_PARTITION], io_manager.read)).read_all()
    assert "BAD corrupt" in run_xfer("verify", tmp_path / "orders").output


def test_write_with_matching_schema_reads_each_shard_once_and_does_not_infer_extra_fields(tmp_path, monkeypatch):
    dataset = Dataset(parse_location(f"{tmp_path}/orders/changes"))
    io_manager = ParquetIOManager(dataset, extra_fields=(Field("$op", "_op", ColumnType("string")),))
    shards = [[{"n": 1, "$op": "insert"}], [{"n": 2, "$op": "delete"}]]
    write_shards(io_manager, shards)
    read_shards, iter_batches = [], DocumentShard.iter_batches
    monkeypatch.setattr(DocumentShard, "iter_batches", lambda shard: read_shards.append(shard) or iter_batches(shard))
    table = pq.ParquetFile(write_shards(io_manager, shards).location).read()
    assert len(read_shards) == 2
    assert table.to_pydict() == {"n": [1, 2], "_op": ["insert", "delete"], "_rescued": [None, None]}
    assert io_manager.schema_store.read_schema().describe_columns() == {"n": "long"}


def test_concurrent_schema_merges_preserve_every_column(destination, monkeypatch):
    schema_store, barrier, creation_results = SchemaStore(parse_location(destination)), Barrier(4), []
    write_if_absent = type(schema_store.root).write_if_absent

    def write_after_barrier(path, file_bytes):
        if path.name == "_schema-1.json":
            barrier.wait(30)
        creation_results.append(is_created := write_if_absent(path, file_bytes))
        return is_created

    monkeypatch.setattr(type(schema_store.root), "write_if_absent", write_after_barrier)
    statistics = [FieldStatistics({"document": 1}, {key.encode(): FieldStatistics({"bool": 1})}) for key in "abcd"]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(schema_store.merge_statistics, statistics))
    assert creation_results.count(False) >= 3
    assert schema_store.read_schema().describe_columns() == dict.fromkeys("abcd", "bool")
    assert [file_info.location.name for file_info in schema_store.root.list_directory()[0]] == [
        f"_schema-{index}.json" for index in range(1, 5)
    ]
    (schema_store.root / "_schema-4.json").write(b"{")
    with pytest.raises(XferError, match=r"_schema-4\.json is corrupt"):
        schema_store.read_schema()


def test_every_stored_asset_loads_as_arrow(db, tmp_path):
    insert_documents(db, 0, {"_id": 1, "items": [{"n": 1}]})
    insert_documents(db, 1, {"_id": 2, "items": [{"n": 2, "sku": "a"}], "note": "b"})
    insert_documents(db, 2, {"_id": 2.5})
    attributes = ExportHarness(db, tmp_path).build_attributes(days_per_run=None)
    export = MongoExport(**attributes, outputs=["ndjson", "parquet"])
    report = MongoReport(**attributes | {"name": "report", "database": db.name})
    asset_keys = [*map(export.asset_key, ["raw", "ndjson", "parquet"]), *map(report.asset_key, ["collection", "csv"])]
    tables = []

    @dg.asset(partitions_def=export.partitions, ins={key.path[1]: dg.AssetIn(key) for key in asset_keys})
    def collect_tables(
        raw: pa.RecordBatchReader, ndjson: pa.Table, parquet: pa.RecordBatchReader, collection: pa.Table, csv: pa.Table
    ) -> None:
        tables[:] = [raw.read_all(), ndjson, parquet.read_all(), collection, csv]

    definitions = build_definitions(export, report)
    assets, resources = [*definitions.assets, collect_tables], definitions.resources
    tags = {
        "dagster/asset_partition_range_start": FIRST_PARTITION.key,
        "dagster/asset_partition_range_end": (FIRST_PARTITION + 1).key,
    }
    dg.materialize(assets, resources=resources, tags=tags)
    expected = {"_id": [1, 2], "items": [[{"n": 1, "sku": None}], [{"n": 2, "sku": "a"}]], "note": [None, "b"]}
    assert [table.select(list(expected)).to_pydict() for table in tables[:4]] == [expected] * 4
    assert tables[4]["_id"].to_pylist() == ["1", "2"]

    dg.materialize(assets, resources=resources, partition_key=(FIRST_PARTITION + 2).key, selection=asset_keys[:3])
    dg.materialize(assets, resources=resources, tags=tags, selection=[collect_tables])
    assert (tables[2]["_id"].type, tables[2].select(list(expected)).to_pydict()) == (pa.float64(), expected)


def test_documented_queries_over_drifting_schema_match_mongodb_aggregates(db, tmp_path, monkeypatch):
    """Each of 12 partitions represents one month of schema drift. The queries are read from docs/parquet.md."""
    monkeypatch.chdir(tmp_path)
    for month in range(12):
        for index in range(3):
            document = {
                "total": Decimal128(f"{index}.05") if month >= 9 else index + 0.25 if month >= 4 else index,
                "quantity": "n/a" if (month, index) == (5, 0) else month,
                "customer": {"id": index, **({"points": month} if month >= 10 else {})},
                "items": [{"price": 1.5 if month >= 7 else 1}] if month >= 2 else [],
                "discount": month if month >= 6 else None,
                **({"tax": index} if month == 11 else {}),
            }
            insert_documents(db, month, document)
    export = ExportHarness(db, "exports").run_job(FIRST_PARTITION.key, (FIRST_PARTITION + 9).key, **PARQUET_ONLY)
    export.run_job((FIRST_PARTITION + 10).key, (FIRST_PARTITION + 11).key, **PARQUET_ONLY)
    assert "tax" not in read_table(export).column_names

    expressions = {column_name: f"${column_name}" for column_name in ("total", "quantity", "discount", "tax")}
    expressions |= {"points": "$customer.points", "price": {"$sum": "$items.price"}}
    [expected] = db.orders.aggregate(
        [
            {
                "$group": {
                    "_id": 0,
                    **{column_name: {"$sum": expression} for column_name, expression in expressions.items()},
                }
            }
        ]
    )
    expected = {column_name: Decimal(str(expected[column_name])) for column_name in expressions}
    exec_globals = {}
    exec("\n".join(extract_code_blocks("docs/parquet.md", "python")), exec_globals)
    rows_by_engine = {
        "duckdb": exec_globals["relation"].to_arrow_table().to_pylist(),
        "pyarrow": exec_globals["table"].to_pylist(),
        "polars": exec_globals["lazy_frame"].collect().to_dicts(),
        "pandas": pa.Table.from_pandas(exec_globals["frame"]).to_pylist(),
    }
    for engine, rows in rows_by_engine.items():
        actual = {
            column_name: sum(row[column_name] or 0 for row in rows)
            for column_name in ("total", "quantity", "discount", "tax")
        }
        actual["points"] = sum(row["customer"]["points"] or 0 for row in rows)
        actual["price"] = sum(item["price"] for row in rows for item in row["items"])
        assert actual == expected, engine
    assert exec_globals["relation"].sum("total").fetchall() == [(expected["total"],)]
