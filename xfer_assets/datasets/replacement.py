"""The conditions under which a run may replace a stored partition."""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

import orjson

from xfer_assets.engine.write_result import WriteResult
from xfer_assets.errors import XferError, format_count, format_run_option

SOURCE_SETTINGS_KEY = "source_settings"
SOURCE_COUNT_KEY = "source_count"
_DIGEST_PREFIX = "scrypt:"  # marks the digest of a setting whose value must not be stored or displayed
ID_CHECKSUM_KEY = "id_checksum"
ERASED_COUNT_KEY = "erased_rows"  # the total number of rows that `xfer erase` has removed from the partition
ERASED_FIELDS_KEY = "erased_by"  # the field paths of the conditions of `xfer erase`
# Copied to a derived partition's metadata, where they protect it if its upstream partition is deleted.
INHERITED_KEYS = (SOURCE_SETTINGS_KEY, SOURCE_COUNT_KEY, ID_CHECKSUM_KEY, ERASED_COUNT_KEY, ERASED_FIELDS_KEY)
ALLOW_SHRINK_HINT = f"The stored partition was kept. To replace it anyway, {format_run_option('allow_shrink')}."
# The metadata key of each setting in a manifest that has no SOURCE_SETTINGS_KEY.
_VERSION_1_KEYS = {"namespace": "source", "timezone": "timezone"}
# The value of each setting in a manifest that was written before the setting existed.
_IMPLIED_SETTINGS: dict[str, Any] = {"date_format": None, "mask": {}}


@cache
def compute_digest(secret: bytes) -> str:
    """Return a digest that is expensive to compute, to resist a dictionary search for `secret`."""
    return _DIGEST_PREFIX + hashlib.scrypt(secret, salt=b"xfer-assets mask", n=2**14, r=8, p=1, dklen=16).hex()


def is_digest(setting: Any) -> bool:
    return str(setting).startswith(_DIGEST_PREFIX)


def to_digest(setting: Any) -> str:
    """Return the digest of the JSON value `setting`, or `setting` if it is a digest."""
    return str(setting) if is_digest(setting) else compute_digest(json.dumps(setting, sort_keys=True).encode())


def get_stored_settings(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the source settings that a manifest's `metadata` records."""
    return dict(
        metadata.get(SOURCE_SETTINGS_KEY)
        or {
            setting_name: metadata[metadata_key]
            for setting_name, metadata_key in _VERSION_1_KEYS.items()
            if metadata_key in metadata
        }
    )


def find_setting_change(settings: Mapping[str, Any], write_result: WriteResult) -> str | None:
    """Describe each of the JSON `settings` that differs from its value in `write_result`, or return None."""
    return describe_changed_settings(_IMPLIED_SETTINGS | get_stored_settings(write_result.metadata), settings)


def describe_changed_settings(stored_settings: Mapping[str, Any], settings: Mapping[str, Any]) -> str | None:
    changes = [
        f"`{setting_name}` differs"
        if is_digest(current_value)
        else f"`{setting_name}` was {orjson.dumps(stored_settings[setting_name]).decode()}, "
        f"and is now {orjson.dumps(current_value).decode()}"
        for setting_name, current_value in settings.items()
        if setting_name in stored_settings
        and stored_settings[setting_name]
        != (to_digest(current_value) if is_digest(stored_settings[setting_name]) else current_value)
    ]
    return "; ".join(changes) or None


def validate_settings(settings: Mapping[str, Any], previous_result: WriteResult) -> None:
    """Raise `XferError` if the source settings of `previous_result` differ from `settings`."""
    if change := find_setting_change(settings, previous_result):
        raise XferError(f"The stored partition was built under other source settings: {change}", ALLOW_SHRINK_HINT)


def validate_replacement(
    new_result: WriteResult,
    previous_result: WriteResult | None,
    allow_shrink: bool,
    *,
    is_date_partitioned: bool = True,
) -> None:
    """Raise if `new_result`, whose rows are not merged with the stored ones, must not replace `previous_result`.

    It compares SOURCE_SETTINGS_KEY and SOURCE_COUNT_KEY of their metadata, or the row counts if either has no source
    count. If `is_date_partitioned`, the count must not decrease; otherwise it may decrease by up to half.
    `allow_shrink` disables both checks.
    """
    if allow_shrink or not previous_result:
        return
    validate_settings(new_result.metadata.get(SOURCE_SETTINGS_KEY, {}), previous_result)
    if SOURCE_COUNT_KEY in new_result.metadata and SOURCE_COUNT_KEY in previous_result.metadata:
        new_count, previous_count = new_result.metadata[SOURCE_COUNT_KEY], previous_result.metadata[SOURCE_COUNT_KEY]
        message = (
            f"The source now has {format_count(new_count, 'document')}, "
            f"and the stored partition was built from {previous_count:,}"
        )
        previous_count -= previous_result.metadata.get(ERASED_COUNT_KEY, 0)
    else:
        new_count, previous_count = new_result.row_count, previous_result.row_count
        message = (
            f"The source now returns {format_count(new_count, 'row')}, and the stored partition has {previous_count:,}"
        )
    if new_count < (previous_count if is_date_partitioned else previous_count / 2):
        raise XferError(message, ALLOW_SHRINK_HINT)
