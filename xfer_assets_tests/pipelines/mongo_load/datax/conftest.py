import json

import pytest


@pytest.fixture
def write_job_file(db, tmp_path):
    """Return a function that writes a DataX job targeting `db.people`. Each column is `name:type` or a dict."""

    def write_job(columns, rows="", reader=None, setting=None, **writer):
        (tmp_path / "rows.csv").write_text(rows)
        reader_name, reader_parameters = reader or ("txtfile", {"path": ["rows.csv"], "column": ["*"]})
        column_entries = [
            dict(zip(("name", "type"), column.split(":"), strict=True)) if isinstance(column, str) else column
            for column in columns
        ]
        destination = {"address": ["host.invalid:27017"], "dbName": db.name, "collectionName": "people"}
        content = {
            "reader": {"name": f"{reader_name}reader", "parameter": reader_parameters},
            "writer": {"name": "mongodbwriter", "parameter": {**destination, "column": column_entries, **writer}},
        }
        path = tmp_path / "job.json"
        path.write_text(json.dumps({"job": {"setting": setting or {}, "content": [content]}}))
        return path

    return write_job


@pytest.fixture
def run_job(run_xfer):
    """Return a function that runs a job, asserts success, and returns the output."""

    def assert_run_succeeds(*arguments):
        cli_result = run_xfer("run", *arguments)
        assert cli_result.exit_code == 0, cli_result.output
        return cli_result.output

    return assert_run_succeeds


@pytest.fixture
def run_failing_job(run_xfer):
    """Return a function that runs a job, asserts failure, and returns the output."""

    def assert_run_fails(*arguments):
        cli_result = run_xfer("run", *arguments)
        assert cli_result.exit_code != 0, cli_result.output
        assert "Traceback" not in cli_result.output
        return cli_result.output

    return assert_run_fails


@pytest.fixture
def read_people(db):
    """Return a function that reads `db.people` without `_id`, sorted by each document's first field."""
    return lambda: sorted(db.people.find({}, {"_id": 0}), key=lambda document: str(next(iter(document.values()))))
