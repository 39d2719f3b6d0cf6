"""Nested configuration models of `MongoLoad`."""

from typing import Any

from pydantic import Field, field_validator

from xfer_assets.orchestration.config import ConfigModel


class RemovalConfig(ConfigModel):
    remove: dict[str, Any] = Field(
        description="A query, in YAML or Extended JSON, in which {day} and {next_day} are dates."
    )

    @field_validator("remove")
    @classmethod
    def _validate_filter(cls, query: dict[str, Any]) -> dict[str, Any]:
        if _is_match_all_filter(query):
            raise ValueError(
                f"`remove`={query!r:.100} is an empty filter, and would remove every document. If that is intended, "
                "write {_id: {$exists: true}}, or use `before: drop`"
            )
        if any(repr({placeholder: None}) in repr(query) for placeholder in ("day", "next_day")):
            raise ValueError('Quote "{day}" in `remove`: YAML parses it as a mapping otherwise')
        return query


def _is_match_all_filter(query: Any) -> bool:
    def is_match_all_clause(operator: str, condition: Any) -> bool:
        if operator in ("$and", "$or") and isinstance(condition, list):
            return (all if operator == "$and" else any)(map(_is_match_all_filter, condition))
        return operator == "$comment"

    return isinstance(query, dict) and all(is_match_all_clause(*clause) for clause in query.items())
