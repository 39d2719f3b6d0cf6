"""The `item_filter` setting: selects the table items that the index must contain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xfer_assets.formats.dynamo_json import DynamoItem, canonicalize_number

type FilterValue = str | bool | int | float


@dataclass(frozen=True)
class ItemFilter:
    """An item matches if each attribute in `allowed_values` has one of its values."""

    allowed_values: Mapping[str, Sequence[FilterValue]]

    def matches_item(self, item: DynamoItem) -> bool:
        return all(
            any(_is_value_match(item.get(attribute_name, {}), allowed_value) for allowed_value in allowed_values)
            for attribute_name, allowed_values in self.allowed_values.items()
        )


def _is_value_match(attribute_value: Mapping[str, object], expected: FilterValue) -> bool:
    if expected == "*":
        return bool(attribute_value)
    if isinstance(expected, bool):
        return attribute_value.get("BOOL") is expected
    actual = attribute_value.get("S" if isinstance(expected, str) else "N")
    if not isinstance(actual, str):
        return False
    if isinstance(expected, str):
        return actual.startswith(expected[:-1]) if expected.endswith("*") else actual == expected
    return canonicalize_number(actual) == canonicalize_number(str(expected))
