"""The project that `xfer init` writes, as the other commands and Dagster use it."""

import os
import runpy
from unittest.mock import patch

import pytest

from xfer_assets import XferError, load_pipelines
from xfer_assets.engine.partitions import DailyPartition


@pytest.fixture
def defs_path(tmp_path, run_xfer, monkeypatch):
    assert run_xfer("init", tmp_path / "shop").exit_code == 0
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        del os.environ["PYTHON_DOTENV_DISABLED"]
        yield tmp_path / "shop/shop/defs/orders/defs.yaml"


@pytest.mark.parametrize(("working_directory", "encoding"), [(".", "utf-16"), ("shop", "utf-8-sig")])
def test_run_reads_the_project_env_file_and_the_environment_takes_precedence(
    db, defs_path, tmp_path, run_xfer, monkeypatch, working_directory, encoding
):
    db.orders.insert_one({"_id": 1})
    defs_path.write_text(
        "type: xfer_assets.MongoExport\nattributes:\n  name: orders\n  start_date: 2024-01-01\n"
        "  source: {database: '{{ env.DATABASE }}', collection: orders}\n  destination: '{{ env.OUTPUT }}'\n"
    )
    uri, os.environ["DATABASE"] = os.environ.pop("MONGO_URI"), db.name
    env_text = f"MONGO_URI={uri}\r\nDATABASE=other\r\nexport OUTPUT='{tmp_path}/out'\r\n"
    (tmp_path / "shop/.env").write_bytes(env_text.encode(encoding))
    monkeypatch.chdir(working_directory)
    command_result = run_xfer("run", defs_path, "--day", DailyPartition.get_today())
    assert (command_result.exit_code, os.environ["DATABASE"]) == (0, db.name), command_result.output
    assert "1 row" in run_xfer("verify", tmp_path / "out/orders").output


def test_command_without_a_file_reads_the_env_file_of_the_working_directory(defs_path, tmp_path, run_xfer, monkeypatch):
    monkeypatch.chdir(defs_path.parent)
    (tmp_path / "shop/.env").write_text("SHOP_SETTING=1\n")
    run_xfer("verify", "missing")
    assert os.environ["SHOP_SETTING"] == "1"
    (tmp_path / "shop/.env").write_bytes(b"PASSWORD=caf\xe9\n")
    assert "shop/.env is not UTF-8 text" in run_xfer("verify", "missing").output


def test_utf_16_defs_file_is_accepted_by_the_cli_and_rejected_by_dagster(defs_path):
    defs_path.write_text(defs_path.read_text(), encoding="utf-16")
    assert [pipeline.name for pipeline in load_pipelines(defs_path)] == ["orders"]
    with pytest.raises(XferError, match=r"orders/defs\.yaml is not UTF-8 text"):
        runpy.run_path(str(defs_path.parents[2] / "definitions.py"))["defs"]()


@pytest.mark.parametrize("existing_content", [None, "*.log", "*.log\n.env\n"])
def test_env_file_is_ignored_once_and_existing_patterns_are_preserved(run_xfer, tmp_path, existing_content):
    ignore_file = tmp_path / ".gitignore"
    if existing_content:
        ignore_file.write_text(existing_content)
    assert run_xfer("init", tmp_path).exit_code == 0
    patterns = ignore_file.read_text().splitlines()
    assert (patterns.count(".env"), "*.log" in patterns) == (1, bool(existing_content))
