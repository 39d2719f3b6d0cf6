"""Conversions between BSON, Extended JSON and typed text. Imports only `errors`.

mypyc compiles `COMPILED_MODULES`. The binaries are in a directory named by the hash of their sources, in the
wheel or in the user's cache, so a stale binary is never loaded: after a source edit, the codec runs interpreted.
"""

import os
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import source_hash
from pathlib import Path

COMPILED_MODULES = (
    "arrow_encoder",
    "bson",
    "csv_encoder",
    "csv_fields",
    "datastore_entities",
    "datastore_names",
    "date_fields",
    "exact_numbers",
    "field_profiler",
    "json_decoder",
    "json_encoder",
    "json_tokens",
    "json_wrappers",
    "masking",
    "protobuf_wire",
    "row_writer",
    "scalars",
    "text_parsers",
    "text_writers",
    "transposition",
)
SOURCE_DIRECTORY = Path(__file__).parent
WHEEL_DIRECTORY_NAME = "_compiled"


def compute_build_key() -> str:
    """Return a hash of the platform and of every file that affects the binaries."""
    sources = [(SOURCE_DIRECTORY / f"{module_name}.py").read_bytes() for module_name in ("compiler", *COMPILED_MODULES)]
    return source_hash(b"\0".join([EXTENSION_SUFFIXES[0].encode(), *sources])).hex()


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "xfer-assets", "codec")


def _activate_binaries() -> bool:
    """Prepend the binary directory of the current sources to `__path__`. Return False if missing or disabled."""
    if os.environ.get("XFER_CODEC") == "interpreted":
        return False
    build_key = compute_build_key()
    for parent_directory in (SOURCE_DIRECTORY / WHEEL_DIRECTORY_NAME, get_cache_directory()):
        if parent_directory.is_absolute() and os.path.isdir(parent_directory / build_key):
            __path__.insert(0, str(parent_directory / build_key))
            return True
    return False


IS_COMPILED = _activate_binaries()
