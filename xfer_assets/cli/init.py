"""`xfer init`."""

from pathlib import Path

import click


@click.command("init")
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init_project(directory: Path) -> None:
    """Create a minimal Dagster project in DIR that runs with `dg dev`."""
    from xfer_assets.cli.project_template import write_project

    example_path = write_project(directory)
    click.echo(f"Wrote {directory}. Define your first pipeline in {example_path}, then:")
    click.echo(f"  cd {directory} && dg dev")
