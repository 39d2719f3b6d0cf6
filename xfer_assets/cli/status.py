"""`xfer status`."""

import json
import warnings
from pathlib import Path
from typing import Any

import click

_MAX_REASON_COUNT = 3


@click.command("status")
@click.argument("pipeline_path", metavar="FILE", type=click.Path(exists=True, path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the ranges as JSON.")
def show_status(pipeline_path: Path, as_json: bool) -> None:
    """Show the partitions of each asset by state, as date ranges.

    FILE is a YAML file or a directory of them. The exit code is 1 if a partition that is due is not ok.
    """
    warnings.simplefilter("ignore")  # Dagster's beta warnings are relevant only to developers

    from xfer_assets.orchestration.loader import load_pipelines
    from xfer_assets.orchestration.status import summarize_states

    ranges_by_asset = summarize_states(load_pipelines(pipeline_path))
    unhealthy_partition_count = sum(
        state_range["days"]
        for ranges in ranges_by_asset.values()
        for state_range in ranges
        if state_range["due"] and state_range["state"] != "ok"
    )
    if as_json:
        click.echo(json.dumps({"ok": not unhealthy_partition_count, "assets": ranges_by_asset}, indent=2))
    else:
        for asset_name, ranges in ranges_by_asset.items():
            click.echo("\n".join([asset_name, *map(_format_range, ranges)]))
    if unhealthy_partition_count:
        raise click.ClickException(f"Due partitions that are not ok: {unhealthy_partition_count:,}.")


def _format_range(state_range: dict[str, Any]) -> str:
    dates = state_range["first"] if state_range["days"] == 1 else f"{state_range['first']} to {state_range['last']}"
    reasons = state_range["reasons"][:_MAX_REASON_COUNT] + ["..."] * (len(state_range["reasons"]) > _MAX_REASON_COUNT)
    due_suffix = "" if state_range["due"] else " (not due)"
    return f"  {state_range['state']:<8}  {dates}{due_suffix}  {'; '.join(reasons)}".rstrip()
