"""User-facing errors: a message and a remediation hint, with secrets redacted."""

import os
import re
import threading
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from urllib.parse import unquote

_URL_PASSWORD_PATTERN = re.compile(r"(\w://[^:/\s]*:)(\S+)(?=@)")
_SECRET_VARIABLE_PATTERN = re.compile("SECRET|PASSWORD|SESSION_TOKEN|MASK_KEY")
_MIN_SECRET_LENGTH = 6  # masking a shorter value would also mask unrelated text
# (thread ID, name, value) in activation order. Not a ContextVar, which a step's thread pools would not inherit.
_env_overrides: dict[object, tuple[int, str, str]] = {}
_env_overrides_lock = threading.Lock()


class XferError(Exception):
    """A non-retryable, picklable error."""

    def __init__(self, message: str, hint: str = "") -> None:
        self.message, self.hint = redact_secrets(message), redact_secrets(hint)
        super().__init__(self.message, self.hint)

    def __str__(self) -> str:
        punctuation = "" if self.message.endswith((".", "?")) else "."
        return f"{self.message}{punctuation} {self.hint}".rstrip()


class TransientError(XferError):
    """A retryable error, such as a dropped connection or a primary election."""

    retries_exhausted = False  # an inner retry loop is exhausted, so an outer loop must not retry


class NotFoundError(XferError):
    """A file, object or collection does not exist."""


class MissingPartitionError(NotFoundError):
    """A partition has no committed manifest."""


class CorruptPartitionError(XferError):
    """The data of a stored partition does not match its manifest."""


def create_concurrent_write_error(target: object) -> XferError:
    return XferError(
        f"A concurrent run is writing {target}",
        "Rerun the partition only if that run also fails.",
    )


@contextmanager
def override_env(variable_name: str, value: str) -> Generator[None]:
    """Set `variable_name` to `value` for all threads and workers of this process, without changing `os.environ`.

    The innermost override applies. A different value from another thread raises `XferError`,
    because it would redirect that thread's connections.
    """
    override_token, thread_id = object(), threading.get_ident()
    with _env_overrides_lock:
        has_conflict = any(
            other_thread_id != thread_id and other_name == variable_name and other_value != value
            for other_thread_id, other_name, other_value in _env_overrides.copy().values()
        )
        if not has_conflict:
            _env_overrides[override_token] = thread_id, variable_name, value
    if has_conflict:
        raise XferError(
            f"A resource in another thread supplies a different value for {variable_name}",
            "Set a distinct `env_name` on each resource, or use separate processes.",
        )
    try:
        yield
    finally:
        del _env_overrides[override_token]  # atomic; no lock, because garbage collection can run this teardown


def get_env_overrides() -> dict[str, str]:
    """Return the innermost active override of each variable."""
    return {variable_name: value for _, variable_name, value in _env_overrides.copy().values()}


def redact_secrets(text: str) -> str:
    """Mask URL passwords in `text`, and every secret in the environment or an active override."""
    text = _URL_PASSWORD_PATTERN.sub(r"\1***", text)
    overrides = [(variable_name, value) for _, variable_name, value in _env_overrides.copy().values()]
    for variable_name, value in [*os.environ.items(), *overrides]:
        if url_match := _URL_PASSWORD_PATTERN.search(value):
            value = url_match[2]
        elif not _SECRET_VARIABLE_PATTERN.search(variable_name):
            continue
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, "***").replace(unquote(value), "***")
    return text


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with a noun or a phrase, as in "1 row" or "2 rows have". `plural` defaults to `singular` + s."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"


def format_run_option(option_name: str) -> str:
    """Return the instruction to enable the run option `option_name`, on the command line and in the UI."""
    return f"pass --{option_name.replace('_', '-')} to xfer run, or set `{option_name}: true` in the launchpad's config"


def suggest_names(unknown_name: str, known_names: Iterable[str]) -> str:
    """Return a hint for `unknown_name`: close matches in `known_names`, otherwise the first 20 names."""
    sorted_names = sorted(known_names)
    names_by_lowercase = {name.lower(): name for name in sorted_names}
    if close_matches := get_close_matches(unknown_name.lower(), names_by_lowercase):
        return f"Did you mean {' or '.join(repr(names_by_lowercase[name]) for name in close_matches)}?"
    if sorted_names:
        return f"Choose from: {', '.join(sorted_names[:20])}{', ...' if len(sorted_names) > 20 else ''}."
    return "Check the name."


def get_required_env(variable_name: str, example: str) -> str:
    """Return the value of `variable_name` from an override or the environment. If it is blank, raise with `example`."""
    if value := get_env_overrides().get(variable_name, os.environ.get(variable_name, "")).strip():
        return value
    raise XferError(f"The environment variable {variable_name} is not set", f"Set it, as in {example}.")


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import `module_name`, or raise `XferError` with installation instructions for `extra_name`."""
    try:
        return import_module(module_name)
    except ImportError:
        raise XferError(
            f"This feature requires the {extra_name!r} extra ({module_name} is not installed)",
            f"In the xfer-assets clone, run `make install EXTRAS={extra_name}`, or in a Python 3.14 "
            f"virtual environment: pip install '.[{extra_name}]'",
        ) from None
