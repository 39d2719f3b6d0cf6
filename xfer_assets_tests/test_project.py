"""Package-level tests: imports, the code location, and projects created by `xfer init`."""

import subprocess
import sys
from pathlib import Path

import dagster as dg

from xfer_assets.definitions import defs
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.orchestration.instance import DAGSTER_INSTANCE_YAML
from xfer_assets.orchestration.loader import list_component_names
from xfer_assets_tests.support.docs import REPOSITORY_ROOT

# Runs each argument as a `dg` command in one process, because the imports take 3 s.
DG_SCRIPT = """
import gc, sys
gc.disable()
from dagster_dg_cli.cli import cli
for command in sys.argv[1:]:
    assert not cli(command.split(), prog_name="dg", standalone_mode=False), command
"""


def test_cli_import_does_not_load_slow_dependencies():
    script = "import sys, xfer_assets.cli; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"dagster", "pymongo", "botocore", "pandas"}.isdisjoint(module_names)


def test_code_location_has_the_expected_asset_dependencies():
    definitions = defs()
    dg.Definitions.validate_loadable(definitions)
    graph = definitions.resolve_asset_graph()
    edges = {
        f"{parent.to_user_string()} -> {key.to_user_string()}"
        for key in graph.get_all_asset_keys()
        for parent in graph.get(key).parent_keys
    }
    assert edges >= {
        "catalog/table_keys -> catalog/mismatches",
        "catalog/index_keys -> catalog/mismatches",
        "catalog/mismatches -> catalog/repair",
        "orders/raw -> orders/ndjson",
    }


def test_repository_dagster_yaml_matches_init_template():
    assert (REPOSITORY_ROOT / "dagster.yaml").read_text() == DAGSTER_INSTANCE_YAML


def test_new_project_scaffolds_and_validates_every_component(run_xfer, tmp_path):
    project_directory = tmp_path / "My Exports"
    assert run_xfer("init", project_directory).exit_code == 0
    assert (project_directory / ".python-version").read_text() == "3.14\n"
    assert 'requires-python = ">=3.14,<3.15"' in (project_directory / "pyproject.toml").read_text()
    commands = [
        f"scaffold defs xfer_assets.{component_name} {component_name.lower()}"
        for component_name in list_component_names()
    ]
    commands += ["check defs", "list defs --json"]
    process = subprocess.run(
        [sys.executable, "-c", DG_SCRIPT, *commands], cwd=project_directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    for component_name in list_component_names():
        assert "automate: false" in next(project_directory.glob(f"*/defs/{component_name.lower()}/*.yaml")).read_text()
    _, success_message, definitions_json = process.stdout.partition("All definitions loaded successfully")
    assert success_message
    assert all(f'"{component_name.lower()}/' in definitions_json for component_name in list_component_names())
    assert "is not empty" in run_xfer("init", project_directory).output


def test_new_project_reports_errors_without_extra_output(run_xfer, tmp_path):
    def run_failing_command(*arguments):
        process = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 1
        return process.stderr

    bin_directory = Path(sys.executable).parent
    assert run_xfer("init", tmp_path).exit_code == 0
    [definition_file] = tmp_path.glob("*/defs/orders/defs.yaml")
    target_arguments = ["-m", f"{definition_file.parents[2].name}.definitions", "--select", "orders/raw"]
    error_output = run_failing_command(
        bin_directory / "dagster",
        "asset",
        "materialize",
        *target_arguments,
        "--partition",
        str(DailyPartition.get_today()),
    )
    assert "MONGO_URI is not set" in error_output and "BetaWarning" not in error_output

    definition_file.write_text(definition_file.read_text() + "  timezone: Berlin\n")
    [error_line] = run_failing_command(bin_directory / "dg", "check", "defs").splitlines()
    assert error_line.startswith(f"Error: {definition_file}:1: `timezone`: Expected an IANA time zone")
