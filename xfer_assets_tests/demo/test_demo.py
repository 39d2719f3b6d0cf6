import os
import socket
import subprocess
import sys


def test_demo_materializes_default_scenarios_and_deletes_temporary_files(tmp_path):
    command = [sys.executable, "-m", "xfer_assets", "demo", "--no-ui"]
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    materialized_assets = {line.split()[0] for line in process.stdout.splitlines() if " ok 3 days" in line}
    assert materialized_assets >= {"members/collection", "orders/ndjson", "tracking/entities", "revenue/csv"}
    assert sum(line.startswith("shop/customers/changes") for line in process.stdout.splitlines()) == 2
    query, _, table = process.stdout.partition("$ duckdb -c ")[2].partition("\n")
    assert "/shop/purchases/parquet/" in query
    assert all(expected_text in table for expected_text in ("decimal", "DE", "JP", "BR"))
    assert list(tmp_path.iterdir()) == []


def test_port_in_use_is_rejected_before_servers_start(run_xfer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cli_result = run_xfer("demo", "--port", listener.getsockname()[1])
    assert cli_result.exit_code == 1
    assert "is in use" in cli_result.output
    assert "Starting" not in cli_result.output
