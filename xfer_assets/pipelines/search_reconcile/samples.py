"""The first rows of each mismatch type or repair outcome, for the preview in the UI."""

from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, Self

import orjson

from xfer_assets.engine.shards import Batch
from xfer_assets.formats.base import EncodedBatch

_MAX_SAMPLES_PER_GROUP = 5


@dataclass
class RowSamples:
    lines_by_group: dict[str, list[bytes]] = field(default_factory=dict)

    def add_line(self, group: str, line: bytes) -> None:
        if len(lines := self.lines_by_group.setdefault(group, [])) < _MAX_SAMPLES_PER_GROUP:
            lines.append(line)

    def merge(self, other_samples: Self) -> None:
        for group, lines in other_samples.lines_by_group.items():
            for line in lines:
                self.add_line(group, line)

    def to_markdown(self) -> str | None:
        """Format the rows as indented code blocks, so that no id is interpreted as Markdown."""
        sections = (
            f"**{group}**\n\n{indent(b''.join(lines).decode().rstrip(), '    ')}"
            for group, lines in self.lines_by_group.items()
        )
        return "\n\n".join(sections) or None


def encode_sampled_batch(rows: list[dict[str, Any]], group_field: str, counters: dict[str, int]) -> Batch:
    """Encode `rows` as NDJSON, with samples for each value of `group_field`."""
    lines, samples = [orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows], RowSamples()
    for row, line in zip(rows, lines, strict=True):
        samples.add_line(row[group_field], line)
    return EncodedBatch.from_rows(lines, counters, samples)
