import json

import bson
import pytest
from bson import ObjectId

from xfer_assets.codec.schema import RowError, Schema
from xfer_assets.engine import pool
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.formats.delimited import Dialect
from xfer_assets.pipelines.load import file_source, job
from xfer_assets.stores.objects import parse_location

PARTITION_KEY, NEXT_PARTITION_KEY = "2024-03-01", "2024-03-02"


def read_rows(path, columns=(), encoding="utf-8", skip_lines=0, **dialect):
    """Return a document for each valid row of `path`, and (line number, reason) for each rejected row."""
    source = file_source.FileRecordSource([parse_location(str(path))], None, Dialect(**dialect), encoding, skip_lines)
    return [
        (location.line_number, row.reason) if isinstance(row, RowError) else bson.decode(row)
        for shard in source.create_read_plan(
            DailyPartition.from_key(PARTITION_KEY), Schema(columns), ExecutionLimits()
        ).shards
        for batch in shard.iter_batches()
        for row, location in zip(batch.rows, batch.block.get_record_locations(), strict=True)
    ]


@pytest.fixture
def parse_content(tmp_path):
    def parse_file_content(content, *columns, **settings):
        path = tmp_path / "rows.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(path, *columns, **settings)

    return parse_file_content


def build_typed_columns(**column_types):
    return [{"name": column_name, "type": type_name} for column_name, type_name in column_types.items()]


class LoadHarness:
    """Writes source files to a partition's directory, and runs a MongoLoad of them through the CLI."""

    def __init__(self, db, directory, run_xfer, write_pipeline_file):
        self.collection, self.directory = db.members, directory
        self._run_xfer, self._write_pipeline_file = run_xfer, write_pipeline_file

    def write_source_file(self, content, file_name="members.csv", partition_key=PARTITION_KEY):
        path = self.directory / "in" / partition_key / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def write_pipeline_file(self, source=None, **settings):
        source = source or {}
        attributes = {
            "name": "members",
            "source": source if "database" in source else {"path": "in/{day}/*", **source},
            "destination": {"database": self.collection.database.name, "collection": "members"},
            "rejects": "out",
        }
        return self._write_pipeline_file(("MongoLoad", attributes | settings))

    def run_pipeline(self, content=None, *, arguments=("--day", PARTITION_KEY), file_name="members.csv", **settings):
        if content is not None:
            self.write_source_file(content, file_name)
        return self._run_xfer("run", self.write_pipeline_file(**settings), *arguments)

    def __call__(self, content=None, **settings):
        """Run the load, assert that it succeeds, and return the stored documents."""
        cli_result = self.run_pipeline(content, **settings)
        assert cli_result.exit_code == 0, cli_result.output
        self.output = cli_result.output
        return self.read_documents()

    def assert_run_fails(self, content=None, **settings):
        cli_result = self.run_pipeline(content, **settings)
        assert cli_result.exit_code == 1 and "Traceback" not in cli_result.output, cli_result.output
        return cli_result.output

    def read_documents(self):
        """Return the stored documents, omitting each generated ObjectId `_id`."""
        return [
            {
                field: field_value
                for field, field_value in document.items()
                if not (field == "_id" and isinstance(field_value, ObjectId))
            }
            for document in self.collection.find()
        ]

    @property
    def rejects_path(self):
        return self.directory / f"out/members/rejects/dt={PARTITION_KEY}/members.ndjson"

    def read_rejects(self):
        return [json.loads(line) for line in self.rejects_path.read_bytes().splitlines()]


@pytest.fixture
def run_load(db, tmp_path, run_xfer, write_pipeline_file):
    return LoadHarness(db, tmp_path, run_xfer, write_pipeline_file)


@pytest.fixture
def force_small_shards(monkeypatch):
    """Lower the size thresholds so that a small file uses many blocks, shards, buckets and workers."""
    monkeypatch.setattr(pool, "MIN_POOL_BYTES", 1)
    monkeypatch.setattr(file_source, "BLOCK_CHARACTERS", 300)
    monkeypatch.setattr(file_source, "SOURCE_BYTES_PER_SHARD", 1000)
    monkeypatch.setattr(job, "ROWS_PER_BUCKET", 200)
