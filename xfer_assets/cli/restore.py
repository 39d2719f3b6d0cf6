"""`xfer restore`."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

import click

from xfer_assets.cli.options import add_date_options, format_rows_and_bytes, resolve_date_range
from xfer_assets.errors import format_count

if TYPE_CHECKING:
    from xfer_assets.engine.progress import ProgressTracker
    from xfer_assets.pipelines.mongo_export.restore import RestoreJob
    from xfer_assets.pipelines.mongo_export.restore_merge import MergeJob, RejectedDocument
    from xfer_assets.pipelines.mongo_export.restore_selection import RestoreSelection


@click.command("restore")
@click.argument("url")
@add_date_options("--through")
@click.option(
    "--all", "is_full_restore", is_flag=True, help="Every stored partition, or the latest of a snapshot export."
)
@click.option("--latest", "is_latest", is_flag=True, help="The latest stored partition.")
@click.option("--to", "target", required=True, metavar="DB.COLLECTION", help="Target collection.")
@click.option("--merge", "should_merge", is_flag=True, help="Insert only the documents whose _id the collection lacks.")
@click.option("--allow-transformed", is_flag=True, help="With --merge, insert masked or projected documents.")
@click.option("--replace", "may_replace", is_flag=True, help="Replace the collection's existing documents.")
@click.option("--allow-shrink", is_flag=True, help="With --replace, allow the collection to have fewer documents.")
@click.option("--keep-newest", is_flag=True, help="For a duplicate _id, restore the newest version.")
@click.option("--keep-ttl", is_flag=True, help="Restore TTL rules, which delete expired documents.")
@click.option("--no-indexes", is_flag=True, help="Build only the _id index.")
@click.option(
    "--workers", "worker_count", type=click.IntRange(1, 256), help="Worker count. Default: available CPU cores."
)
@click.option("--uri-env", default="MONGO_URI", metavar="NAME", help="Environment variable with the MongoDB URI.")
def restore_collection(
    url: str,
    day: datetime | None,
    first_day: datetime | None,
    last_day: datetime | None,
    is_latest: bool,
    target: str,
    should_merge: bool,
    allow_transformed: bool,
    no_indexes: bool,
    worker_count: int | None,
    uri_env: str,
    **options: bool,
) -> None:
    """Restore exported partitions to MongoDB, with the collection's options and indexes.

    URL is <destination>/<name>, as in s3://lake/exports/orders. The files are verified, loaded
    into a staging collection, and that collection is atomically renamed to the target.
    With --merge, the missing documents are inserted into the live collection instead.
    """
    if options["is_full_restore"] + is_latest + bool(day or first_day or last_day) != 1:
        raise click.UsageError("Specify one of --day, --from with --through, --all and --latest.")
    date_range = resolve_date_range(day, first_day, last_day, "--through") if day or first_day or last_day else None
    database, _, collection = target.partition(".")
    if not (database and collection):
        raise click.UsageError(f"--to must be DB.COLLECTION, such as shop.orders; got {target!r}.")
    if options["allow_shrink"] and not options["may_replace"]:
        raise click.UsageError("--allow-shrink requires --replace.")
    if allow_transformed and not should_merge:
        raise click.UsageError("--allow-transformed requires --merge.")
    if should_merge and (options["may_replace"] or options["keep_ttl"] or no_indexes):
        raise click.UsageError(
            "--merge preserves all documents and indexes: omit --replace, --keep-ttl and --no-indexes."
        )

    from xfer_assets.engine.partitions import DailyPartition
    from xfer_assets.pipelines.mongo_export.restore import RestoreJob
    from xfer_assets.pipelines.mongo_export.restore_selection import RawExport
    from xfer_assets.stores.mongo.connection import Namespace
    from xfer_assets.stores.objects import parse_location

    start_time, export = time.monotonic(), RawExport.from_location(parse_location(url))
    if date_range:
        selection = export.select_range(DailyPartition(date_range[0]).get_range(DailyPartition(date_range[1])))
    elif is_latest:
        selection = export.select_latest()
    else:
        selection = export.select_all(include_earlier_snapshots=options["keep_newest"])
    namespace, rejected_count = Namespace(uri_env, database, collection), 0
    if should_merge:
        from xfer_assets.pipelines.mongo_export.restore_merge import MergeJob  # it imports NumPy

        summary, rejected_count = _run_merge(MergeJob(selection, namespace, allow_transformed), worker_count)
    else:
        summary = _run_restore(RestoreJob(selection, namespace, with_indexes=not no_indexes, **options), worker_count)
    status = "FAILED" if rejected_count else "ok"
    formatted_partition_count = format_count(len(selection.partitions), "day")
    click.echo(f"{target}  {status} {formatted_partition_count}, {summary}, {time.monotonic() - start_time:.1f}s")
    for description in selection.describe_coverage(include_gaps=options["is_full_restore"]):
        click.echo(f"  {description}")
    if rejected_count:
        raise click.ClickException(
            f"{target} rejected {format_count(rejected_count, 'document')}, listed above by _id. Resolve each conflict "
            "with its unique index or validator and rerun, or restore into a new collection to read them."
        )


@contextmanager
def _track_progress(selection: RestoreSelection, worker_count: int | None) -> Iterator[ProgressTracker]:
    from tqdm import tqdm

    from xfer_assets.engine.progress import ExecutionLimits, ProgressTracker

    tqdm.set_lock(threading.RLock())  # the default multiprocessing lock leaks a semaphore at os._exit
    with tqdm(total=selection.row_count, unit=" rows", unit_scale=True, leave=False, disable=None) as progress_bar:

        def update_progress_bar(tracker: ProgressTracker) -> None:
            progress_bar.update(tracker.row_count - progress_bar.n)

        yield ProgressTracker(ExecutionLimits(worker_count), update_progress_bar)


def _print_warning(message: str) -> None:
    click.echo(f"Warning: {message}", err=True)


def _print_mask_warning(selection: RestoreSelection) -> None:
    from xfer_assets.pipelines.mongo_export.mask import get_stored_mask

    masks = list(filter(None, map(get_stored_mask, selection.write_results)))
    if masked_fields := dict.fromkeys(f"{path} ({action})" for mask in masks for path, action in mask.items()):
        _print_warning(
            f"The data is masked in {len(masks):,} of {format_count(len(selection.partitions), 'day')}, "
            f"so these fields do not have their original values: {', '.join(masked_fields)}."
        )


def _run_restore(job: RestoreJob, worker_count: int | None) -> str:
    """Run `job`, and return its summary."""
    from tqdm import tqdm

    def report_discard(document_count: int) -> None:
        tqdm.write(f"{job.target}  --replace discards {format_count(document_count, 'document')}")

    _print_mask_warning(job.selection)
    if omissions := job.collection_spec.mask_omissions:
        _print_warning(f"Not restored, because of the masked fields: {', '.join(omissions)}.")
    with _track_progress(job.selection, worker_count) as tracker:
        write_result = job.run_restore(tracker, report_discard)
    for ttl_rule in () if job.keep_ttl else job.collection_spec.ttl_rules:
        _print_warning(
            "A TTL rule was not restored, because it would delete expired documents immediately. To enable it, "
            f"run in {job.target.database}: db.runCommand({json.dumps({'collMod': job.target.collection, **ttl_rule})})"
        )
    formatted_counters = (f"{row_count:,} {counter_name}" for counter_name, row_count in write_result.counters.items())
    return ", ".join([format_rows_and_bytes(write_result.row_count, write_result.size_bytes), *formatted_counters])


def _run_merge(job: MergeJob, worker_count: int | None) -> tuple[str, int]:
    """Run `job`, and return its summary and its count of rejected documents."""
    from tqdm import tqdm

    def report_reject(reject: RejectedDocument) -> None:
        tqdm.write(f"Rejected _id {reject.id_json}: {reject.reason}", sys.stderr)

    _print_mask_warning(job.selection)
    with _track_progress(job.selection, worker_count) as tracker:
        merge_counts = job.run_merge(tracker, report_reject)
    for ttl_index in job.ttl_indexes if merge_counts.inserted_count else ():
        subject = f"The TTL index {ttl_index.name!r} "
        subject += f"({ttl_index.field_name}, expireAfterSeconds {ttl_index.expire_after_seconds})"
        _print_warning(
            f"{subject} deletes {expired_count:,} of the inserted documents again within about a minute. "
            "To retain them, increase its expireAfterSeconds with collMod and rerun, or restore into a new collection."
            if (expired_count := merge_counts.expired_counts[ttl_index.name])
            else f"{subject} applies to the inserted documents; none of them has expired yet."
        )
    summary = f"{merge_counts.inserted_count:,} inserted, {merge_counts.present_count:,} already present"
    superseded_count = (
        job.selection.row_count - merge_counts.inserted_count - merge_counts.present_count - merge_counts.rejected_count
    )
    for counter_name, document_count in ("rejected", merge_counts.rejected_count), ("superseded", superseded_count):
        summary += f", {document_count:,} {counter_name}" * bool(document_count)
    return summary, merge_counts.rejected_count
