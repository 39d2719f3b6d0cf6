"""Demo environment: local servers, sample data, the pipelines in defs/, and the Dagster UI."""

import os
import pkgutil
import shlex
import sys
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Any, Self

from xfer_assets.demo import scenarios
from xfer_assets.demo.servers.process import (
    HOST,
    create_temporary_directory,
    find_free_port,
    is_port_open,
    override_environment,
    run_process,
)
from xfer_assets.errors import XferError, import_extra
from xfer_assets.orchestration.backfill import BackfillRunner
from xfer_assets.orchestration.instance import DAGSTER_INSTANCE_YAML
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.orchestration.run_results import AssetRunResult


class Demo(ExitStack):
    """Context manager that starts the demo servers and configures `os.environ` for them and the Dagster instance."""

    def __init__(self, include_all: bool = False) -> None:
        super().__init__()
        module_names = [module.name for module in pkgutil.iter_modules(scenarios.__path__)]
        all_scenarios: list[scenarios.DemoScenario] = [
            import_module(f"{scenarios.__name__}.{module_name}").SCENARIO for module_name in module_names
        ]
        self.scenarios = [scenario for scenario in all_scenarios if include_all or not scenario.is_resource_intensive]
        self._hints: list[str] = []

    def __enter__(self) -> Self:
        try:
            self.enter_context(override_environment())
            server_factories = dict.fromkeys(
                start_server for scenario in self.scenarios for start_server in scenario.server_factories
            )
            servers = [self.enter_context(start_server()) for start_server in server_factories]
            self.dagster_home = self.enter_context(create_temporary_directory("demo"))
            (self.dagster_home / "dagster.yaml").write_text(DAGSTER_INSTANCE_YAML + "nux: {enabled: false}\n")
            self.env = {
                variable_name: variable_value
                for server in servers
                for variable_name, variable_value in server.env.items()
            }
            self.env["DAGSTER_DISABLE_TELEMETRY"] = "true"
            self.env["DAGSTER_HOME"] = str(self.dagster_home)
            self.env["XFER_DEMO_LAKE"] = str(self.dagster_home / "lake")
            self.env["XFER_DEMO_SCENARIOS"] = ",".join(scenario.name for scenario in self.scenarios)
            os.environ.update(self.env)
        except BaseException:
            self.close()
            raise
        return self

    def run_scenario(self, scenario: scenarios.DemoScenario) -> list[AssetRunResult]:
        partitions = scenario.get_partitions()
        if hint := scenario.seed_data(partitions):
            self._hints.append(hint)
        pipelines, last_date = load_pipelines(scenario.definitions_path), partitions[-1].date
        run_results = BackfillRunner(pipelines).run(partitions[0].date, last_date, {})
        if scenario.change_data:
            scenario.change_data()
            run_results += BackfillRunner(pipelines).run(last_date, last_date, {})
        return run_results

    def run_query(self, query_template: str) -> str:
        """Run the `duckdb_query` of a scenario, and return its command line and its result table."""
        query = query_template.format(lake=self.env["XFER_DEMO_LAKE"].replace("'", "''"))
        with import_extra("duckdb", "sandbox").connect() as connection:
            return f'$ duckdb -c "{query}"\n{connection.sql(query)}'.rstrip()

    def build_hints(self) -> list[str]:
        script_path = self.dagster_home / "env.sh"
        script_path.write_text(
            "".join(
                f"export {variable_name}={shlex.quote(variable_value)}\n"
                for variable_name, variable_value in self.env.items()
            )
        )
        return [f"To use these servers from another shell:  . {script_path}", *self._hints]

    def start_ui(self, port: int | None = None, *extra_modules: str) -> str:
        """Start the Dagster UI on `port` and return the URL of the asset catalog, which shows partition status."""
        ui_port = port or find_free_port(3000)
        command: list[Any] = [sys.executable, "-m", "dagster", "dev", "--host", HOST]
        command += ["--port", ui_port]
        for module in ("xfer_assets.definitions", *extra_modules):
            command += ["-m", module]
        env = {"TMPDIR": str(self.dagster_home)}  # Dagster receives SIGKILL and cannot delete its socket files
        self._ui_process = self.enter_context(
            run_process(command, self.dagster_home, lambda: is_port_open(ui_port), env=env)
        )
        return f"http://{HOST}:{ui_port}/assets"

    def wait_for_interrupt(self) -> None:
        """Block until KeyboardInterrupt. Raise `XferError` if the UI process exits first."""
        with suppress(KeyboardInterrupt):
            self._ui_process.wait()
            raise XferError(f"The Dagster UI has stopped with exit code {self._ui_process.returncode}")
