"""Nested settings models and run configuration of MongoReport."""

import re
from email.utils import getaddresses
from typing import Annotated

import dagster as dg
from pydantic import AfterValidator, Field, field_validator

from xfer_assets.orchestration.config import (
    COERCE_TO_LIST,
    ConfigModel,
    EnvVarName,
    NonEmptyStr,
)


def _validate_mailbox(mailbox: str) -> str:
    addresses = getaddresses([mailbox])
    is_single_address = len(addresses) == 1 and re.fullmatch(r"[\w.+=%&'/#-]+@[\w.-]+", addresses[0][1], re.ASCII)
    if not (is_single_address and mailbox.isprintable()):
        raise ValueError(
            f"Expected one email address, as in ann@example.com or Ann <ann@example.com>, got {mailbox[:100]!r}"
        )
    return mailbox


Mailbox = Annotated[str, AfterValidator(_validate_mailbox)]


class MailConfig(ConfigModel):
    sender: Mailbox = Field(description="The From address.")
    to: Annotated[list[Mailbox], COERCE_TO_LIST] = Field(min_length=1, description="The recipients.")
    cc: Annotated[list[Mailbox], COERCE_TO_LIST] = Field([], description="The Cc recipients.")
    subject: NonEmptyStr = Field("{name} for {day}", description="The subject template. May contain {name} and {day}.")
    attach_megabytes: float = Field(
        10, ge=0, le=25, description="The maximum attachment size. A larger CSV is sent as a link."
    )
    url_env: EnvVarName = Field(
        "SMTP_URL", description="The name of the environment variable that contains the server's URL."
    )

    @field_validator("subject")
    @classmethod
    def _normalize_subject(cls, subject: str) -> str:
        return " ".join(subject.split())


class ReportRunConfig(dg.Config):
    allow_shrink: bool = Field(
        False, description="Replace a stored partition even if its source has shrunk or its settings have changed."
    )


class MailRunConfig(dg.Config):
    send_mail: bool = Field(False, description="Also send mail in a backfill or a multi-partition run.")
