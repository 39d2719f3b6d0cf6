"""The selection and the output of `xfer run --dry-run`."""

from collections.abc import Iterator, Sequence

import click

from xfer_assets.cli.options import DayArgument
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError, format_count
from xfer_assets.orchestration.backfill import BackfillRunner
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.reporting import translate_disk_errors
from xfer_assets.pipelines.load.component import LoadPipeline
from xfer_assets.pipelines.load.dry_run import DryRunReport
from xfer_assets.pipelines.load.job import format_reject

_MAX_VALUE_CHARACTERS = 200


def preview_loads(
    pipelines: Sequence[Pipeline], selectors: Sequence[str], first_day: DayArgument | None, last_day: DayArgument | None
) -> bool:
    """Print the dry run of each load in `pipelines` that matches `selectors`. Return True if none would fail."""
    runner = BackfillRunner(pipelines, selectors)
    selected_pipelines = [
        pipeline for pipeline in pipelines if any(key.path[0] == pipeline.name for key in runner.asset_keys)
    ]
    loads = [pipeline for pipeline in selected_pipelines if isinstance(pipeline, LoadPipeline)]
    if not loads:
        raise XferError(
            "--dry-run supports only MongoLoad and SimpleDbLoad, and no such pipeline is selected", "Nothing was run."
        )
    for pipeline in selected_pipelines:
        if not isinstance(pipeline, LoadPipeline):
            click.echo(f"{pipeline.name}  skipped: {type(pipeline).__name__} has no dry run")
    is_success = True
    for load in loads:
        load.validate_range(is_range=first_day != last_day)
        partitions = runner.get_partitions(load.asset_key(load.stage_name), first_day, last_day)
        if first_day != last_day and not load.has_dated_source:
            partitions = [partition for partition in partitions if not partition.is_closed]
        if not partitions:
            click.echo(f"{load.name}  nothing to do")
        for partition in partitions:
            is_success &= _preview_partition(load, partition)
    click.echo("Dry run: nothing was written. Conflicts with stored rows, indexes and validators were not checked.")
    return is_success


def _preview_partition(load: LoadPipeline, partition: DailyPartition) -> bool:
    try:
        with translate_disk_errors():
            report = load.simulate_partition(partition)
    except XferError as error:
        click.echo(f"Error: {load.name}, {partition}: {error}", err=True)
        return False
    click.echo(f"{load.name} {partition} -> {report.write_result.location}")
    for line in _format_report(report):
        click.echo("".join(character if character.isprintable() else repr(character)[1:-1] for character in line))
    if (target := load.create_target()).deletes_before_load:
        scope = "all" if target.is_dropped_before_load else "the matching"
        click.echo(f"  `before`: a real run first deletes {scope} documents of {target}")
    return not report.exceeds_error_limit


def _format_report(report: DryRunReport) -> Iterator[str]:
    fields = [field for row in report.rows for field in row]
    path_width = max((len(field.path) for field in fields), default=0)
    type_width = max((len(field.type_name) for field in fields), default=0)
    for row_number, row in enumerate(report.rows, 1):
        yield f"  Row {row_number}"
        for path, type_name, value_json in row:
            yield f"    {path:<{path_width}}  {type_name:<{type_width}}  {_truncate_text(value_json)}"
    for reject in report.rejects:
        yield f"  Rejected: {format_reject(reject)}"
        yield f"    {_truncate_text(reject['text'])}"
    write_result, rejected_count = report.write_result, report.reject_counts.total()
    if omitted_count := rejected_count - len(report.rejects):
        formatted_counts = (
            f"{column or '(whole row)'} {row_count:,}" for column, row_count in report.reject_counts.most_common(20)
        )
        yield (
            f"  {format_count(omitted_count, 'more reject')} not shown. "
            f"All rejects by column: {', '.join(formatted_counts)}"
        )
    if ignored_columns := write_result.metadata.get("ignored_columns"):
        yield f"  Ignored columns: {ignored_columns}"
    row_counts = {"valid": write_result.row_count, "rejected": rejected_count}
    row_counts |= {counter_name: row_count for counter_name, row_count in write_result.counters.items() if row_count}
    yield (
        f"  {'WOULD FAIL' if report.exceeds_error_limit else 'ok'}: "
        f"{format_count(write_result.read_count, 'row')} read, "
        f"{', '.join(f'{row_count:,} {counter_name}' for counter_name, row_count in row_counts.items())}; "
        f"`error_limit` allows {report.max_rejected_count:,}"
    )


def _truncate_text(text: str) -> str:
    return text[:_MAX_VALUE_CHARACTERS] + "..." * (len(text) > _MAX_VALUE_CHARACTERS)
