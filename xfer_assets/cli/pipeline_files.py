"""Loader for the FILE argument of a command: a YAML file of pipelines, a directory of them, or a DataX job file."""

import json
import re
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

import xfer_assets
from xfer_assets.cli.options import DayArgument
from xfer_assets.engine.date_template import has_date_placeholder
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.yaml_documents import MAX_FILE_BYTES


def load_pipeline_file(path: Path, first_day: DayArgument | None, job_settings: dict[str, Any]) -> list[Pipeline]:
    """Return the pipelines in `path`. `first_day` and `job_settings` apply only to a DataX job."""
    if _is_datax_job_file(path):
        pipeline_name = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
        attributes = {
            "name": pipeline_name if pipeline_name[:1].isalpha() else f"job_{pipeline_name}",
            "job": str(path),
        }
        # In a time zone behind UTC, yesterday can be two days before today's UTC date.
        attributes["start_date"] = str(first_day if isinstance(first_day, date) else DailyPartition.get_today() - 2)
        pipeline = xfer_assets.MongoLoad.from_attributes(attributes | job_settings, Path.cwd())
        if not first_day and has_date_placeholder(pipeline.model_dump(exclude={"variables"})):  # a job has no schedule
            raise XferError(f"{path} requires a partition date", "Specify either --day, or both --from and --to.")
        return [pipeline]
    if job_settings:
        raise XferError(
            "--timezone, --var, --source and --rejects apply only to DataX job files", f"Edit {path} instead."
        )
    return load_pipelines(path)


def _is_datax_job_file(path: Path) -> bool:
    """Return True if `path` appears to be JSON and references no `xfer_assets` component."""
    with suppress(OSError), path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES)
        decoded_content = content.decode(json.detect_encoding(content), errors="replace").lstrip()
        is_json = path.suffix.lower() == ".json" or decoded_content.startswith(("{", "/"))
        return is_json and "xfer_assets." not in decoded_content
    return False
