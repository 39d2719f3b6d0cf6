"""Loading of the pipelines in a YAML file or a directory, outside a Dagster project."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from xfer_assets.errors import XferError, suggest_names
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.orchestration.yaml_documents import add_error_location, read_documents

_DOCUMENT_KEYS = ("type", "attributes", "requirements")


def load_pipelines(path: Path) -> list[Pipeline]:
    """Load the pipelines of a YAML file, or of all YAML files under a directory, in path order."""
    pipelines, is_directory = [], path.is_dir()
    for yaml_path in sorted(_find_yaml_files(path)) if is_directory else [path]:
        for line_number, document in read_documents(yaml_path):
            if not is_directory or _is_pipeline_document(document):
                with add_error_location(yaml_path, line_number):
                    pipelines.append(_parse_pipeline(document, yaml_path.absolute().parent))
    if not pipelines:
        raise XferError(f"{path} defines no pipeline", "Define one with `type:` and `attributes:`.")
    return pipelines


def _find_yaml_files(directory: Path) -> Iterator[Path]:
    """Yield the YAML files under `directory`, recursively.

    Hidden entries are skipped, as are virtual environments, which contain the demo's pipelines.
    """
    try:
        paths = list(directory.iterdir())
    except OSError as error:
        raise XferError(f"Cannot read {directory}: {error.strerror}") from None
    for path in paths:
        if path.name.startswith("."):
            continue
        if path.is_dir(follow_symlinks=False) and not (path / "pyvenv.cfg").exists():
            yield from _find_yaml_files(path)
        elif path.suffix.lower() in (".yaml", ".yml"):
            yield path


def _is_pipeline_document(document: Any) -> bool:
    """Return False for other YAML, such as dagster.yaml, and for the components of other packages."""
    if not isinstance(document, dict):
        return False
    package, _, class_name = str(document.get("type")).rpartition(".")
    return package.startswith("xfer") or (
        "attributes" in document and (not package or bool(_find_component(class_name)))
    )


def _parse_pipeline(document: Any, base_directory: Path) -> Pipeline:
    if not isinstance(document, dict):
        raise XferError(f"A pipeline must be a mapping with `type` and `attributes`, not {type(document).__name__}")
    for key in document:
        if key not in _DOCUMENT_KEYS:
            raise XferError(f"Unknown key `{key}`", suggest_names(str(key), _DOCUMENT_KEYS))
    type_name = str(document.get("type"))
    package, _, class_name = type_name.partition(".")
    if package != "xfer_assets" or not (component_class := _find_component(class_name)):
        message = f"Unknown type {type_name!r}" if "type" in document else "`type` is missing"
        type_names = [f"xfer_assets.{component_name}" for component_name in list_component_names()]
        raise XferError(message, suggest_names(type_name, type_names))
    return component_class.from_attributes(document.get("attributes") or {}, base_directory)


def list_component_names() -> list[str]:
    """Return the class names of all registered pipelines. This imports each of them."""
    return list(filter(_find_component, dir(import_module("xfer_assets"))))


def _find_component(class_name: str) -> type[Pipeline] | None:
    attribute = getattr(import_module("xfer_assets"), class_name, None)
    return attribute if isinstance(attribute, type) and issubclass(attribute, Pipeline) else None
