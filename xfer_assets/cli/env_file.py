"""Loading of a project's `.env` file before a command runs."""

import io
import json
from os.path import abspath, isfile
from pathlib import Path
from typing import Any

import click

from xfer_assets.errors import XferError


def add_env_file_loading(command: click.Command) -> click.Command:
    """Make `command` first load the `.env` file of its `pipeline_path` argument or of the working directory."""
    callback = command.callback
    assert callback

    def load_and_invoke(**arguments: Any) -> Any:
        if env_path := _find_env_file(arguments.get("pipeline_path")):
            _load_env_file(env_path)
        return callback(**arguments)

    command.callback = load_and_invoke
    return command


def _find_env_file(pipeline_path: Path | None) -> Path | None:
    """Return the first existing `.env` file, or None.

    The search order is the project of `pipeline_path`, the working directory, and the working directory's project.
    """
    directories = [pipeline_path and _find_project_directory(pipeline_path), Path(), _find_project_directory(Path())]
    return next((directory / ".env" for directory in directories if directory and isfile(directory / ".env")), None)


def _find_project_directory(path: Path) -> Path | None:
    path = Path(abspath(path))
    return next((directory for directory in (path, *path.parents) if isfile(directory / "pyproject.toml")), None)


def _load_env_file(path: Path) -> None:
    """Set the environment variables that `path` defines, except those that are already set."""
    from dotenv import load_dotenv

    try:
        content = path.read_bytes()
        load_dotenv(stream=io.StringIO(content.decode(json.detect_encoding(content)), newline=None))
    except OSError as error:
        raise XferError(f"Cannot read {path.absolute()}: {error.strerror}", "Check its permissions.") from None
    except ValueError:  # the error's message could quote a secret
        raise XferError(f"{path.absolute()} is not UTF-8 text", "Save it as UTF-8.") from None
