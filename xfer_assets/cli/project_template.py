"""File templates for the Dagster project that `xfer init` creates."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from xfer_assets.errors import XferError
from xfer_assets.orchestration.instance import DAGSTER_INSTANCE_YAML
from xfer_assets.pipelines.mongo_export.component import MongoExport

_IGNORE_PATTERNS = (b".env", b".venv/", b".dg/", b".tmp_dagster_home*/", b"__pycache__/")
_PYPROJECT_TEMPLATE = """\
# Install xfer-assets from its checkout, wheel or git URL into this project's environment.
[project]
name = "{package}"
version = "0.1.0"
requires-python = ">=3.14,<3.15"

[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[tool.dg]
directory_type = "project"

[tool.dg.project]
root_module = "{package}"

[tool.dg.cli]
suppress_warnings = ["project_and_activated_venv_mismatch"]
"""

_DEFINITIONS_TEMPLATE = '''\
"""Code location that loads all pipelines in defs/."""

from pathlib import Path

import dagster as dg

from xfer_assets import validate_defs_encoding


@dg.definitions
def defs() -> dg.Definitions:
    validate_defs_encoding(Path(__file__).parent)
    pipelines = dg.load_from_defs_folder(path_within_project=Path(__file__).parent)
    # Steps run in one process, because starting a process per step takes seconds.
    return dg.Definitions.merge(pipelines, dg.Definitions(executor=dg.in_process_executor))
'''

_ENV_FILE_TEMPLATE = """\
# `dg dev` and `xfer` read this file. It is not committed.
# MONGO_URI=mongodb://user:password@host:27017
# AWS_PROFILE=default
"""


def write_project(directory: Path) -> Path:
    """Write the project into `directory`, which must be new or empty, and return the example pipeline's path."""
    if directory.exists() and any(not child.name.startswith(".") for child in directory.iterdir()):
        raise XferError(f"{directory} is not empty", "Specify a new or empty directory.")
    package_name = re.sub(r"\W+", "_", directory.resolve().name.lower(), flags=re.ASCII).strip("_")
    if not package_name.isidentifier() or package_name in sys.stdlib_module_names or find_spec(package_name):
        package_name = f"my_{package_name}".rstrip("_")
    attributes = MongoExport.build_example_attributes("orders")
    example_path = f"{package_name}/defs/orders/defs.yaml"
    contents_by_path = {
        "pyproject.toml": _PYPROJECT_TEMPLATE.format(package=package_name),
        ".python-version": "3.14\n",
        "dagster.yaml": DAGSTER_INSTANCE_YAML,
        ".env": _ENV_FILE_TEMPLATE,
        f"{package_name}/__init__.py": "",
        f"{package_name}/definitions.py": _DEFINITIONS_TEMPLATE,
        f"{package_name}/defs/__init__.py": "",
        example_path: yaml.safe_dump({"type": "xfer_assets.MongoExport", "attributes": attributes}, sort_keys=False),
    }
    try:
        for relative_path, content in contents_by_path.items():
            if not (path := directory / relative_path).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content)
        _append_ignore_patterns(directory / ".gitignore")
    except OSError as error:
        raise XferError(f"Cannot write {error.filename}: {error.strerror}") from None
    return directory / example_path


def _append_ignore_patterns(path: Path) -> None:
    """Create or extend the .gitignore at `path`, so that Git ignores the credentials in `.env`."""
    content = path.read_bytes() if path.exists() else b""
    if missing_patterns := [pattern for pattern in _IGNORE_PATTERNS if pattern not in content.splitlines()]:
        separator = b"\n" if content and not content.endswith(b"\n") else b""
        path.write_bytes(content + separator + b"\n".join(missing_patterns) + b"\n")
