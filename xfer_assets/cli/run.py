"""`xfer run`."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from xfer_assets.cli.options import (
    DayArgument,
    RelativeDayParamType,
    add_date_options,
    format_rows_and_bytes,
    select_range_bounds,
)
from xfer_assets.cli.startup import prepare_pipeline_command
from xfer_assets.errors import format_count

if TYPE_CHECKING:
    from xfer_assets.orchestration.run_results import AssetRunResult


@click.command("run")
@click.argument("pipeline_path", metavar="FILE", type=click.Path(exists=True, path_type=Path))
@add_date_options(param_type=RelativeDayParamType())
@click.option(
    "--select", "selectors", multiple=True, metavar="ASSET", help="Materialize only this pipeline, collection or asset."
)
@click.option(
    "--missing", "only_missing", is_flag=True, help="Only the partitions that are missing, open, stale or corrupt."
)
@click.option("--allow-shrink", is_flag=True, help="Allow a smaller export to replace a closed partition.")
@click.option("--force", is_flag=True, help="Load a partition even if a newer one is loaded.")
@click.option("--send-mail", is_flag=True, help="Send report emails for a date range too.")
@click.option("--dry-run", is_flag=True, help="Convert the loads, print rows and rejects, and write nothing.")
@click.option("--timezone", metavar="ZONE", help="A job's time zone, as in Etc/GMT-8, which is DataX's GMT+8.")
@click.option("--var", "variable_assignments", multiple=True, metavar="NAME=VALUE", help="A variable of a job.")
@click.option("--source", metavar="PATH", help="Input files that replace a job's reader.")
@click.option("--rejects", metavar="URL", help="Output location for a job's rejected rows.")
def run_pipelines(
    pipeline_path: Path,
    day: DayArgument | None,
    first_day: DayArgument | None,
    last_day: DayArgument | None,
    selectors: tuple[str, ...],
    only_missing: bool,
    dry_run: bool,
    timezone: str | None,
    variable_assignments: tuple[str, ...],
    source: str | None,
    rejects: str | None,
    **options: bool,
) -> None:
    """Materialize the pipelines of a YAML file or a directory, or a DataX job, with no daemon.

    DAY is a date, today or yesterday. With no day, each pipeline runs its scheduled partition:
    yesterday for a dated source, and today for an undated one.

    The run is recorded in $DAGSTER_HOME when that is set. The exit code is 0 only if every partition
    and every blocking check passed.
    """
    first_day, last_day = (
        select_range_bounds(day, first_day, last_day) if day or first_day or last_day else (None, None)
    )
    if not all("=" in assignment for assignment in variable_assignments):
        raise click.UsageError("Each --var must have the format NAME=VALUE.")
    if dry_run and only_missing:
        raise click.UsageError("--missing reads the target's state, which --dry-run does not access. Omit --missing.")
    job_settings = {"timezone": timezone, "source": source and {"path": source}, "rejects": rejects}
    job_settings["variables"] = dict(assignment.split("=", 1) for assignment in variable_assignments)
    prepare_pipeline_command()

    from xfer_assets.cli.pipeline_files import load_pipeline_file
    from xfer_assets.orchestration.backfill import BackfillRunner

    pipelines = load_pipeline_file(
        pipeline_path,
        first_day,
        {option_name: option_value for option_name, option_value in job_settings.items() if option_value},
    )
    if dry_run:
        from xfer_assets.cli.dry_run import preview_loads

        raise SystemExit(0 if preview_loads(pipelines, selectors, first_day, last_day) else 1)
    runner = BackfillRunner(pipelines, selectors)
    with show_progress_bar():
        asset_results = runner.run(
            first_day,
            last_day,
            {option_name: option_value for option_name, option_value in options.items() if option_value},
            only_missing,
        )
    if not print_run_results(asset_results):
        raise SystemExit(1)


@contextmanager
def show_progress_bar() -> Iterator[None]:
    """Display a progress bar for the running asset if stderr is a terminal."""
    from tqdm import tqdm

    from xfer_assets.orchestration.reporting import PROGRESS_LOGGER

    class ProgressBarHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                tqdm.write(record.getMessage(), sys.stderr)
                return
            label, row_count, total_row_count = record.args  # type: ignore[misc]
            if label != self.name:
                self.name = str(label)
                progress_bar.set_description_str(self.name, refresh=False)
                progress_bar.total = total_row_count  # type: ignore[assignment]
                progress_bar.reset()
            progress_bar.update(row_count - progress_bar.n)  # type: ignore[operator]

    tqdm.set_lock(threading.RLock())  # the default multiprocessing lock can spawn a subprocess
    with tqdm(desc="starting", unit=" rows", unit_scale=True, leave=False, disable=None) as progress_bar:
        handler = ProgressBarHandler()
        PROGRESS_LOGGER.addHandler(handler)
        PROGRESS_LOGGER.setLevel(logging.WARNING if progress_bar.disable else logging.INFO)
        try:
            yield
        finally:
            PROGRESS_LOGGER.removeHandler(handler)


def print_run_results(asset_results: list[AssetRunResult]) -> bool:
    """Print one line per asset in `asset_results`, then warnings and errors. Return True if no asset failed."""
    name_width = max((len(asset_result.asset_name) for asset_result in asset_results), default=0)
    for asset_result in asset_results:
        formatted_skipped_count = format_count(asset_result.skipped_partition_count, "past day")
        suffix = (
            f"  (undated source: skipped {formatted_skipped_count})" if asset_result.skipped_partition_count else ""
        )
        if asset_result.expired_partition_count:
            suffix += f"  (skipped {format_count(asset_result.expired_partition_count, 'expired day')})"
        click.echo(f"{asset_result.asset_name:<{name_width}}  {_format_summary(asset_result)}{suffix}")
        for partition_key, metadata in asset_result.metadata_by_partition.items():
            if dropped_count := metadata.get("dropped"):
                click.echo(f"{'':<{name_width}}  {partition_key}: dropped {format_count(dropped_count, 'stored row')}")
    for asset_result in asset_results:
        for warning in asset_result.warnings:
            click.echo(f"Warning: {asset_result.asset_name}: {warning}", err=True)
        for error in asset_result.errors:
            click.echo(f"Error: {error}", err=True)
    return not any(asset_result.errors for asset_result in asset_results)


def _format_summary(asset_result: AssetRunResult) -> str:
    status = "FAILED" if asset_result.errors else "skipped" if asset_result.is_blocked else "ok"
    if not asset_result.metadata_by_partition:
        return "nothing to do" if status == "ok" else status
    if metadata := asset_result.metadata_by_partition.get(""):
        return f"{status}  {metadata['summary']}"
    partition_metadata = list(asset_result.metadata_by_partition.values())

    def sum_metadata(metadata_key: str) -> int:
        return sum(metadata.get(metadata_key, 0) for metadata in partition_metadata)

    summary_parts = [format_count(len(partition_metadata), "day")]
    if "rows" in partition_metadata[-1]:
        summary_parts += [
            format_rows_and_bytes(sum_metadata("rows"), sum_metadata("bytes")),
            f"{sum_metadata('seconds'):.1f}s",
        ]
    summary_parts += [
        f"{sum_metadata(metadata_key):,} {metadata_key}"
        for metadata_key in ("rejected", "superseded", "filtered", "retained")
        if sum_metadata(metadata_key)
    ]
    status = {"ok": "ok", "FAILED": "FAILED, but wrote", "skipped": "only"}[status]
    detail = partition_metadata[-1].get("summary") or partition_metadata[-1].get("location", "")
    return f"{status} {', '.join(summary_parts)}  {detail}".rstrip()
