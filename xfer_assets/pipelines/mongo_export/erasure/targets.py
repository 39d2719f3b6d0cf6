"""The exports of a pipeline file that an erasure covers, and the validation of its paths against them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from xfer_assets.codec.type_inference import FieldStatistics
from xfer_assets.engine.progress import ExecutionLimits
from xfer_assets.errors import XferError, suggest_names
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.pipelines.mongo_export.collection_names import MEMBER_NAME_PATTERN, to_member_name
from xfer_assets.pipelines.mongo_export.component import MongoExport
from xfer_assets.pipelines.mongo_export.database import MongoDatabaseExport
from xfer_assets.pipelines.mongo_export.erasure.base import Erasure, ErasureTarget
from xfer_assets.pipelines.mongo_export.erasure.conditions import Conditions
from xfer_assets.pipelines.mongo_export.erasure.documents import DocumentErasure

_MAX_LISTED_POSITION_COUNT = 50


def find_targets(pipeline: Pipeline) -> list[ErasureTarget]:
    """Return the exports of `pipeline`, including the stored collections that it no longer exports."""
    if isinstance(pipeline, MongoExport):
        root = pipeline.create_dataset(pipeline.destination, "raw").root.parent
        settings = pipeline.source.to_source_settings(pipeline.timezone)
        limits = ExecutionLimits(pipeline.speed.to_limits().worker_count)
        target_name = "/".join(pipeline.key_prefix)
        return [ErasureTarget(target_name, root, pipeline.mask, limits, pipeline.schema_pins, settings)]
    if not isinstance(pipeline, MongoDatabaseExport):
        return []
    targets = [target for member in pipeline.get_members() for target in find_targets(member)]
    targets_by_name = {target.name: target for target in targets}
    database_root = pipeline.resolve_location(pipeline.destination) / pipeline.name
    for parent_directory in dict.fromkeys([database_root, *(target.root.parent for target in targets)]):
        for root in parent_directory.list_directory()[1]:
            if MEMBER_NAME_PATTERN.fullmatch(root.name) and all(root != target.root for target in targets):
                target_name, default_mask = f"{pipeline.name}/{root.name}", vars(pipeline)["mask"]
                target = targets_by_name.get(target_name) or ErasureTarget(
                    target_name, root, default_mask, targets[0].limits
                )
                targets.append(replace(target, root=root))
    return targets


def select_targets(targets: list[ErasureTarget], selectors: Sequence[str]) -> list[ErasureTarget]:
    """Return the `targets` that match `selectors`. A selector is a pipeline, `pipeline/collection` or a collection."""

    pipeline_names = {target.name.partition("/")[0] for target in targets}

    def is_selected(target: ErasureTarget, selector: str) -> bool:
        pipeline_name, _, member_name = target.name.partition("/")
        if selector in pipeline_names:  # a pipeline name does not also select a collection of that name
            return selector == pipeline_name
        return selector == target.name or member_name in {selector, to_member_name(selector)} - {""}

    for selector in selectors:
        if not any(is_selected(target, selector) for target in targets):
            raise XferError(
                f"--select {selector!r} matches no export or collection. An erasure covers all assets of an export",
                suggest_names(selector, [target.name for target in targets]),
            )
    return [
        target for target in targets if not selectors or any(is_selected(target, selector) for selector in selectors)
    ]


def validate_condition_paths(erasures: Sequence[DocumentErasure]) -> None:
    """Raise unless one of `erasures` has found all paths of their shared conditions."""
    conditions = erasures[0].conditions
    paths = conditions.values_by_path.keys()
    if any(paths <= erasure.found_paths for erasure in erasures):
        return
    if failures := [failure for erasure in erasures for failure in erasure.list_masked_path_failures()]:
        raise XferError("\n".join(failures))
    failures = [failure for erasure in erasures for failure in erasure.list_failures()]
    for path in paths:
        if not any(path in erasure.found_paths for erasure in erasures):
            known_paths = [
                known_path
                for known_path in _list_paths(erasures)
                if not any(map(conditions.is_value_in_name, [known_path, *known_path.split(".")]))
            ]
            raise XferError(
                f"No stored document has a value in the field {path!r}",
                "\n".join([_suggest_paths(path, known_paths), *failures]),
            )
    raise XferError(
        f"No export has all of the fields {', '.join(map(repr, paths))}, and a document must match on each",
        "To erase the documents that match on any of them, run one command per field.",
    )


def describe_unmatched_values(erasures: Sequence[Erasure], conditions: Conditions) -> Iterator[str]:
    """For each path of `conditions` with several values, yield the positions of those that `erasures` did not match."""
    document_erasures = [erasure for erasure in erasures if isinstance(erasure, DocumentErasure)]
    for path, values in conditions.values_by_path.items():
        positions = [
            str(position)
            for position, value in enumerate(values, 1)
            if not any(erasure.has_matched_value(path, value) for erasure in document_erasures)
        ]
        if positions and len(values) > 1:
            listed_positions = positions[:_MAX_LISTED_POSITION_COUNT] + ["..."] * (
                len(positions) > _MAX_LISTED_POSITION_COUNT
            )
            yield (
                f"No document matches {len(positions):,} of the {len(values):,} values of {path!r}. "
                f"Their positions: {', '.join(listed_positions)}."
            )


def validate_mask_paths_exist(erasure: Erasure) -> None:
    """Raise if a path of `erasure.target.mask` is in no stored document, because the path may be misspelled."""
    has_documents = any(erasure.files.get_write_result(file_key).row_count for file_key in erasure.source_file_keys)
    missing_paths = sorted(erasure.target.mask.keys() - erasure.found_paths)
    if missing_paths and has_documents and erasure.target.source_settings:
        raise XferError(
            f"`mask` contains the field {missing_paths[0]!r}, which no stored document of {erasure.target.name} has",
            _suggest_paths(missing_paths[0], _list_paths([erasure]))
            + " If the field is new, export one partition with the mask first.",
        )


def _suggest_paths(path: str, known_paths: list[str]) -> str:
    related_paths = [
        known_path for known_path in known_paths if known_path.endswith(f".{path}") or known_path.startswith(f"{path}.")
    ]
    return suggest_names(path, set(related_paths or known_paths) - {path})


def _list_paths(erasures: Sequence[Erasure]) -> list[str]:
    return [path for erasure in erasures for path in _iter_paths(erasure.profile_sources())]


def _iter_paths(statistics: FieldStatistics, path_prefix: str = "") -> Iterator[str]:
    if statistics.item:
        yield from _iter_paths(statistics.item, path_prefix)
    for field_name, child_statistics in statistics.fields.items():
        yield (path := path_prefix + field_name.decode(errors="replace"))
        yield from _iter_paths(child_statistics, f"{path}.")
