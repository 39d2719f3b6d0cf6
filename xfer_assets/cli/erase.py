"""`xfer erase`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from xfer_assets.cli.startup import prepare_pipeline_command
from xfer_assets.errors import XferError, format_count

if TYPE_CHECKING:
    from xfer_assets.orchestration.pipeline import Pipeline
    from xfer_assets.pipelines.mongo_export.erasure.base import Erasure
    from xfer_assets.pipelines.mongo_export.erasure.conditions import Conditions


# Extra arguments are allowed here and rejected below, because click's error would quote them.
@click.command("erase", context_settings={"allow_extra_args": True})
@click.argument("pipeline_path", metavar="FILE", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--where",
    "condition_options",
    multiple=True,
    metavar="FIELD=VALUE",
    help="Remove these documents. FIELD=- reads standard input.",
)
@click.option(
    "--masked-fields", "should_apply_mask", is_flag=True, help="Apply the current `mask` to the stored partitions."
)
@click.option("--select", "selectors", multiple=True, metavar="NAME", help="Only this export or collection.")
@click.option(
    "--yes", "should_apply", is_flag=True, help="Rewrite the files. Without it, the documents are only counted."
)
def erase_documents(
    pipeline_path: Path,
    condition_options: tuple[str, ...],
    should_apply_mask: bool,
    selectors: tuple[str, ...],
    should_apply: bool,
) -> None:
    """Remove documents, or masked fields, from every stored partition of the exports in FILE.

    With several --where options, a document must match every FIELD, with any of that FIELD's values.
    The source is neither read nor changed. After an interruption, rerun the same command.
    """
    if click.get_current_context().args:
        raise click.UsageError("Expected exactly one FILE argument. Quote a --where option whose VALUE has spaces.")
    if bool(condition_options) == should_apply_mask:
        raise click.UsageError("Specify either --where or --masked-fields.")
    values_by_path = _parse_conditions(condition_options)
    prepare_pipeline_command()

    from xfer_assets.engine.temporary_directory import create_temporary_directory
    from xfer_assets.orchestration.loader import load_pipelines
    from xfer_assets.orchestration.reporting import translate_disk_errors
    from xfer_assets.pipelines.mongo_export.erasure.conditions import Conditions

    conditions = Conditions(values_by_path)
    try:
        with translate_disk_errors(), create_temporary_directory() as temporary_directory:
            pipelines = load_pipelines(pipeline_path)
            erasures = _scan_exports(pipelines, selectors, conditions, temporary_directory)
            _run_erasures(erasures, pipelines, conditions, should_apply)
    except XferError as error:
        raise click.ClickException(conditions.redact_values(str(error))) from None


@contextmanager
def _translate_errors(erasure: Erasure) -> Iterator[None]:
    """Prefix an `XferError` with the export name of `erasure`, and replace a hint that is specific to `xfer run`."""
    try:
        yield
    except XferError as error:
        hint = "" if error.hint.startswith("Rerun") else error.hint
        raise XferError(f"{erasure.target.name}: {error.message}", f"{hint} Rerun the same command.".lstrip()) from None


def _parse_conditions(options: Sequence[str]) -> dict[str, list[str]]:
    """Parse `options` into values by field path. No error quotes an option, which may contain a value to erase."""
    if sum(option.partition("=")[2] == "-" for option in options) > 1:
        raise click.UsageError("Only one --where option can read standard input.")
    values_by_path: dict[str, list[str]] = {}
    for option in options:
        field_path, separator, value_text = option.partition("=")
        if not (separator and all(field_path.split("."))):
            raise click.UsageError("--where must be FIELD=VALUE with a dotted FIELD, as in customer.email=VALUE.")
        values = _read_values(field_path) if value_text == "-" else [value_text]
        if not (values and all(map(str.strip, values))):
            raise click.UsageError("--where has an empty VALUE. Check that the variable or the input is set.")
        try:
            "".join([field_path, *values]).encode()
        except UnicodeEncodeError:
            raise click.UsageError("--where is not valid UTF-8. Check the encoding of the terminal or input.") from None
        values_by_path.setdefault(field_path, []).extend(values)
    return values_by_path


def _read_values(field_path: str) -> list[str]:
    if sys.stdin.isatty():
        lines = [click.prompt(f"Value of {field_path}", hide_input=True, err=True)]
    else:
        lines = [line.decode("utf-8-sig", "surrogateescape") for line in sys.stdin.buffer.read().splitlines()]
    return list(filter(None, map(str.strip, lines)))


def _scan_exports(
    pipelines: list[Pipeline], selectors: Sequence[str], conditions: Conditions, temporary_directory: Path
) -> list[Erasure]:
    """Scan and validate every export of `pipelines` that matches `selectors`, before any is changed."""
    from xfer_assets.pipelines.mongo_export.erasure import targets
    from xfer_assets.pipelines.mongo_export.erasure.documents import DocumentErasure
    from xfer_assets.pipelines.mongo_export.erasure.masked_fields import MaskErasure

    if not (all_targets := [target for pipeline in pipelines for target in targets.find_targets(pipeline)]):
        raise XferError("FILE defines no MongoExport or MongoDatabaseExport", "Only their files can be erased.")
    erasures: list[Erasure] = []
    for target in targets.select_targets(all_targets, selectors):
        if conditions.values_by_path:
            erasures.append(DocumentErasure(target, conditions, temporary_directory / f"ids-{len(erasures)}"))
        elif target.mask:
            erasures.append(MaskErasure(target))
    if not erasures:
        raise XferError("--masked-fields requires a `mask`, and no selected export has one", "Add it to FILE.")
    for erasure in erasures:
        with _translate_errors(erasure):
            erasure.scan_export()
        if isinstance(erasure, MaskErasure):
            targets.validate_mask_paths_exist(erasure)
    if not any(erasure.files.partitions or erasure.files.errors for erasure in erasures):
        raise XferError(
            f"No stored partition exists under {erasures[0].target.root}", "Check `destination` and `name`."
        )
    if document_erasures := [erasure for erasure in erasures if isinstance(erasure, DocumentErasure)]:
        targets.validate_condition_paths(document_erasures)
    return erasures


def _run_erasures(
    erasures: list[Erasure], pipelines: list[Pipeline], conditions: Conditions, should_apply: bool
) -> None:
    from xfer_assets.pipelines.mongo_export.erasure.targets import describe_unmatched_values

    unmatched_descriptions = list(describe_unmatched_values(erasures, conditions))  # a rewrite may scan again

    def print_line(line: str) -> None:
        click.echo(conditions.redact_values(line))

    for erasure in erasures:
        export_name = erasure.target.name
        if erasure.source_file_keys and (
            missing_paths := sorted(conditions.values_by_path.keys() - erasure.found_paths)
        ):
            print_line(f"{export_name}  skipped: no document has a value in {', '.join(map(repr, missing_paths))}")
            continue
        print_line(f"{export_name}  {_format_counts(erasure, 'matching' if conditions.values_by_path else 'unmasked')}")
        for warning in erasure.list_warnings():
            print_line(f"{export_name}  {warning}")
        if should_apply:
            with _translate_errors(erasure):
                erasure.rewrite_export()
            print_line(f"{export_name}  rewrote {format_count(len(erasure.rewritten_file_keys), 'file')}")
    for description in unmatched_descriptions:
        print_line(description)
    print_line("Not covered:")
    for description in _list_uncovered_copies(erasures, pipelines, bool(conditions.values_by_path)):
        print_line(f"  {description}")
    if not should_apply:
        print_line("Nothing was changed. To erase, add --yes.")
    if failures := [failure for erasure in erasures for failure in erasure.list_failures()]:
        raise XferError(".\n  ".join(["Some files could not be searched, and may still contain the data", *failures]))


def _format_counts(erasure: Erasure, qualifier: str) -> str:
    from xfer_assets.engine.partitions import format_date_ranges

    counts_by_partition = erasure.count_documents()
    stored_partitions = {key.partition for key in erasure.files.partitions}
    summary = format_count(sum(counts_by_partition.values()), f"{qualifier} document")
    summary += f" in {len(counts_by_partition):,} of {format_count(len(stored_partitions), 'day')}"
    return f"{summary}: {format_date_ranges(counts_by_partition)}" if counts_by_partition else summary


def _list_uncovered_copies(erasures: list[Erasure], pipelines: list[Pipeline], has_conditions: bool) -> list[str]:
    from xfer_assets.pipelines.mongo_export.erasure.files import STAGES
    from xfer_assets.stores.objects.base import BucketPath

    roots = [erasure.target.root for erasure in erasures]
    descriptions = [
        "MongoDB. A document that still exists in the source is written again by the next export of its partition."
    ] * has_conditions
    roots_by_bucket = {root.path.partition("/")[0]: root for root in roots if isinstance(root, BucketPath)}
    for bucket, root in roots_by_bucket.items():
        try:
            if root.is_versioned():
                descriptions.append(
                    f"Earlier object versions: the bucket {bucket!r} is versioned. Delete its noncurrent versions."
                )
        except XferError as error:
            descriptions.append(f"Earlier object versions, if the bucket {bucket!r} is versioned. {error.message}")
    descriptions += [
        f"Parts of an aborted upload of {path}, which the store has not deleted. MinIO deletes them after about a day."
        for erasure in erasures
        for path in erasure.files.undeleted_upload_paths
    ]
    directories = (
        directory for root in roots for directory in root.list_directory()[1] if directory.name not in STAGES
    )
    descriptions += [f"{directory}, which is not an asset of the export." for directory in directories]
    export_names = {erasure.target.name for erasure in erasures}
    for pipeline in pipelines:
        for member in pipeline.get_members() or [pipeline]:
            if (pipeline_name := "/".join(member.key_prefix)) not in export_names:
                descriptions.append(f"{pipeline_name} ({type(member).__name__}), which may contain copies.")
    return [
        *descriptions,
        "Sent mail, restored collections, backups, and the output of your own assets that read these files.",
        "Dagster's event log, which has previews of each partition's first rows, and sample `_id` values of checks.",
    ]
