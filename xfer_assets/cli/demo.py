"""`xfer demo`."""

import warnings

import click

from xfer_assets.cli.run import print_run_results, show_progress_bar
from xfer_assets.errors import XferError


@click.command("demo")
@click.option("--no-ui", is_flag=True, help="Print the run results and exit.")
@click.option("--all", "include_all", is_flag=True, help="Include the resource-intensive pipelines.")
@click.option("--port", type=click.IntRange(1, 65535), help="UI port. Default: 3000, or a free port if it is in use.")
def run_demo(no_ui: bool, include_all: bool, port: int | None) -> None:
    """Start local servers, run the sample pipelines, and open the Dagster UI on the result."""
    warnings.simplefilter("ignore")

    from xfer_assets.demo.environment import Demo
    from xfer_assets.demo.servers.process import is_port_open

    if port and is_port_open(port):
        raise XferError(f"Port {port} is in use", "Specify a different port with --port.")
    click.echo("Starting local servers. On first use, they are installed from conda-forge.")
    with Demo(include_all) as environment:
        for scenario in environment.scenarios:
            with show_progress_bar():
                asset_results = environment.run_scenario(scenario)
            if not print_run_results(asset_results):
                raise SystemExit(1)
        for scenario in environment.scenarios:
            if scenario.duckdb_query:
                click.echo(f"\n{environment.run_query(scenario.duckdb_query)}")
        if no_ui:
            return
        ui_url = environment.start_ui(port)
        click.echo(
            "\n".join(["", *environment.build_hints(), f"Dagster UI: {ui_url}  (Ctrl-C stops the UI and all servers)"])
        )
        click.launch(ui_url)
        environment.wait_for_interrupt()
