"""Path patterns with wildcards and date placeholders."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from itertools import chain

from xfer_assets.engine.date_template import render_date_template, replace_date_placeholders
from xfer_assets.errors import XferError
from xfer_assets.stores.objects.base import FileInfo, StoragePath

_TOKEN_PATTERN = re.compile(r"\0[Ymd]|\*\*/|.", re.DOTALL)  # \0Y marks the year: no path contains that byte
_DIGIT_COUNT_BY_MARKER = {"\0Y": 4, "\0m": 2, "\0d": 2}
_REGEX_BY_WILDCARD = {"*": "[^/]*", "?": "[^/]", "**/": "(?:[^/]+/)*"}
_RECURSIVE_REGEX_BY_WILDCARD = {"*": ".*", "?": ".?", "**/": ".*/"}  # as in the txtfile reader of DataX


def _insert_date_markers(path: str) -> str:
    def mark_directives(offset_days: int, date_format: str) -> str:
        marked_format = re.sub("%(?=[Ymd])", "\0", date_format)
        if offset_days or "%" in marked_format:  # the sensor could not parse the date from a file name
            raise ValueError(f"A path supports only {{day}}, with no offset and the directives %Y, %m and %d: {path!r}")
        return marked_format

    return replace_date_placeholders(path, mark_directives)


def validate_date_placeholder(path: str) -> None:
    marked_path = _insert_date_markers(path)
    if "{day" in path and not all(marker in marked_path for marker in _DIGIT_COUNT_BY_MARKER):
        raise ValueError(
            f"The date in {path!r} is incomplete. Use {{day}}, or include all of %Y, %m and %d, as in {{day:%Y/%m/%d}}"
        )


def render_path_pattern(pattern: StoragePath, partition_date: date) -> StoragePath:
    return replace(pattern, path=render_date_template(pattern.path, partition_date))


def _compile_pattern(marked_pattern: str, is_recursive: bool = False) -> re.Pattern[str]:
    regex, regex_by_wildcard = "", _RECURSIVE_REGEX_BY_WILDCARD if is_recursive else _REGEX_BY_WILDCARD
    for token in _TOKEN_PATTERN.findall(marked_pattern):
        if token in _DIGIT_COUNT_BY_MARKER:
            group_name = token[1]
            regex += (
                f"(?P={group_name})"
                if f"<{group_name}>" in regex
                else rf"(?P<{group_name}>\d{{{_DIGIT_COUNT_BY_MARKER[token]}}})"
            )
        else:
            regex += regex_by_wildcard.get(token) or re.escape(token)
    may_be_directory = not (is_recursive and re.search("[*?]", marked_pattern))
    return re.compile(f"{regex}(?:/.*)?" if may_be_directory else regex, re.DOTALL)


def find_matching_files(pattern: StoragePath, is_recursive: bool = False) -> list[FileInfo]:
    """Return the files matching `pattern`, sorted by path. A literal directory matches its direct children.

    Wildcards skip names that start with . or _, which are markers and incomplete uploads. With `is_recursive`
    no name is skipped, wildcards also match /, and a directory matches all of its descendants.
    """
    components = _insert_date_markers(pattern.path).split("/")
    literal_component_count = next(
        (index for index, component in enumerate(components) if re.search("[*?\0]", component)), len(components) - 1
    )
    if components[0] and not literal_component_count:
        if len(components) > 1 or re.search("[*?\0]", components[0]):
            raise XferError(
                f"{pattern} has a wildcard or date placeholder in its bucket name", "Specify a literal bucket name."
            )
        literal_component_count = 1
    root = replace(pattern, path="/".join(components[:literal_component_count]) or "/")
    iter_files = _iter_matching_descendants if is_recursive else _iter_matching_files
    files_by_path = {
        file_info.location.path: file_info for file_info in iter_files(root, components[literal_component_count:])
    }
    return [files_by_path[path] for path in sorted(files_by_path)]


def _iter_matching_descendants(root: StoragePath, components: list[str]) -> Iterator[FileInfo]:
    relative_pattern = "/".join(components) or "*"
    regex, root_length = _compile_pattern(relative_pattern, is_recursive=True), len((root / "").path)
    files, directories = root.list_directory(re.split("[*?\0]", relative_pattern)[0])
    descendants = chain(files, *(directory.walk_files() for directory in directories))
    return (file_info for file_info in descendants if regex.fullmatch(file_info.location.path, root_length))


def _iter_matching_files(directory: StoragePath, components: list[str]) -> Iterator[FileInfo]:
    component, *remaining_components = components or ["*"]
    if remaining_components and not re.search("[*?\0]", component):
        yield from _iter_matching_files(directory / component, remaining_components)
        return
    files, directories = directory.list_directory(re.split("[*?\0]", component)[0])
    regex = _compile_pattern(component)

    def is_matching_name(path: StoragePath) -> bool:
        return bool(regex.fullmatch(path.name)) and (path.name[:1] not in "._" or component[:1] in "._")

    if component == "**":
        yield from _iter_matching_files(directory, remaining_components)
        remaining_components = components
    elif not remaining_components:
        yield from (file_info for file_info in files if is_matching_name(file_info.location))
        if re.search("[*?]", component):
            return
    for subdirectory in filter(is_matching_name, directories):
        yield from _iter_matching_files(subdirectory, remaining_components)


def group_files_by_date(pattern: StoragePath, is_recursive: bool = False) -> dict[date, list[FileInfo]]:
    """Return the files matching `pattern`, grouped by the value of its date placeholder."""
    regex = _compile_pattern(_insert_date_markers(pattern.path), is_recursive)
    files_by_date = dict[date, list[FileInfo]]()
    for file_info in find_matching_files(pattern, is_recursive):
        if path_match := regex.fullmatch(file_info.location.path):
            with suppress(ValueError):  # the digits are not a valid date
                files_by_date.setdefault(date(*map(int, path_match.group("Y", "m", "d"))), []).append(file_info)
    return files_by_date
