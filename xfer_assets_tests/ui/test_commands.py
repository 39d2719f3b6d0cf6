"""Tests the commands that start the UI or launch runs from a repository checkout."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import dagster as dg
import psutil
import pytest
from playwright.sync_api import expect

from xfer_assets.demo.environment import Demo
from xfer_assets.demo.servers.process import HOST, create_temporary_directory, find_free_port, is_port_open, run_process
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets_tests.support.docs import REPOSITORY_ROOT
from xfer_assets_tests.ui.browsing import assert_visible, take_screenshot, wait_until

BIN_DIRECTORY = Path(sys.executable).parent


@pytest.fixture(scope="module")
def seeded_demo():
    """The demo servers with sample data, all pipelines enabled, and no partition materialized."""
    with Demo() as demo:
        for scenario in demo.scenarios:
            scenario.seed_data(scenario.get_partitions())
        del os.environ["XFER_DEMO_SCENARIOS"]
        os.environ["TMPDIR"] = str(demo.dagster_home)
        yield demo


def run_dg_command(*arguments):
    completed_process = subprocess.run(
        [BIN_DIRECTORY / "dg", *arguments], cwd=REPOSITORY_ROOT, capture_output=True, text=True
    )
    assert completed_process.returncode == 0, completed_process.stdout + completed_process.stderr
    return completed_process.stdout


def test_demo_opens_asset_catalog_and_cleans_up_on_sigint(page, tmp_path):
    url_file = tmp_path / "url"
    for launcher_name in ("xdg-open", "open"):  # fake browser launchers that record the URL
        (tmp_path / launcher_name).write_text(f'#!/bin/sh\necho "$1" > "{url_file}"\n')
        (tmp_path / launcher_name).chmod(0o755)
    command = [BIN_DIRECTORY / "xfer", "demo", "--port", find_free_port()]
    with create_temporary_directory("ui") as temporary_directory:
        env = {"TMPDIR": str(temporary_directory), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
        with run_process(command, tmp_path, url_file.exists, env=env, timeout_seconds=300) as process:
            page.goto(wait_until(url_file.read_text).strip())
            assert_visible(page, "ndjson")
            assert_visible(page, "The same documents as relaxed JSON")
            expect(page.get_by_text("3", exact=True).first).to_be_visible()  # materialized partition count
            take_screenshot(page, "first-page")
            child_processes = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, signal.SIGINT)
            assert process.wait(30) == 0
            assert psutil.wait_procs(child_processes, 10)[1] == []
        assert list(temporary_directory.iterdir()) == []


def test_dg_check_loads_definitions(seeded_demo):
    assert "All definitions loaded successfully" in run_dg_command("check", "defs")


def test_dg_launch_materializes_partition_and_range(seeded_demo):
    partition_keys = [(DailyPartition.get_today() - day_offset).key for day_offset in (3, 2, 1)]
    run_dg_command("launch", "--assets", "group:orders", "--partition", partition_keys[0])
    run_dg_command(
        "launch", "--assets", "group:members", "--partition-range", f"{partition_keys[0]}...{partition_keys[2]}"
    )
    with dg.DagsterInstance.get() as instance:
        get_materialized_partitions = instance.get_materialized_partitions
        assert get_materialized_partitions(dg.AssetKey(["orders", "ndjson"])) == {partition_keys[0]}
        assert get_materialized_partitions(dg.AssetKey(["members", "collection"])) == set(partition_keys)


@pytest.mark.parametrize("command_line", ["dg dev -w workspace.yaml", "dagster dev"])
def test_dev_server_lists_every_pipeline(seeded_demo, page, command_line):
    program, *options = command_line.split()
    port = find_free_port()
    command = ["sh", "-c", 'cd "$0" && exec "$@"', REPOSITORY_ROOT, BIN_DIRECTORY / program, *options]
    command += ["--host", HOST, "--port", port]
    with run_process(command, seeded_demo.dagster_home, lambda: is_port_open(port)):
        page.goto(f"http://{HOST}:{port}/asset-groups")
        for group_name in ("catalog", "members", "orders", "revenue", "shop", "tracking", "videos"):
            assert_visible(page, group_name)
