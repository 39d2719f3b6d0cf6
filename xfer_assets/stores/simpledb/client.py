"""A SimpleDB client whose batch operations accept pre-encoded items in the `Form` parameter.

botocore traverses, validates and quotes each of a batch's hundreds of parameters repeatedly, which costs
several times the rest of the call. botocore still handles credentials, transport and errors.
"""

import base64
import hmac
import re
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlsplit

from botocore import auth
from botocore.exceptions import NoCredentialsError

from xfer_assets.formats.simpledb_items import SimpleDbItem
from xfer_assets.stores import aws

MAX_CONNECTION_COUNT = 64
_SIGNER_NAME = "xfer-v2"
_is_unreserved_or_colon = re.compile(r"[\w.:-]*", re.ASCII).fullmatch  # matches most names, numbers and dates


def get_simpledb_client() -> Any:
    client = aws.get_client(
        "sdb", signature_version=_SIGNER_NAME, parameter_validation=False, max_pool_connections=MAX_CONNECTION_COUNT
    )
    client.meta.events.register("before-parameter-build.simpledb", _move_form_to_context, unique_id=_SIGNER_NAME)
    return client


def build_put_parameters(item: SimpleDbItem) -> list[str]:
    """Return the BatchPutAttributes parameters of `item`, without the `Item.N.` prefix."""
    parameters = [f"ItemName={_percent_encode(item.name)}"]
    for attribute_number, (attribute_name, attribute_value) in enumerate(item.attribute_pairs, 1):
        name_parameter, value_prefix, replace_parameter = _build_attribute_parameters(attribute_number, attribute_name)
        parameters += (name_parameter, value_prefix + _percent_encode(attribute_value), replace_parameter)
    return parameters


@lru_cache(4096)
def _build_attribute_parameters(attribute_number: int, attribute_name: str) -> tuple[str, str, str]:
    prefix = f"Attribute.{attribute_number}"
    return f"{prefix}.Name={_percent_encode(attribute_name)}", f"{prefix}.Value=", f"{prefix}.Replace=true"


def build_delete_parameters(item_name: str, attribute_names: Sequence[str]) -> list[str]:
    """Return the BatchDeleteAttributes parameters that delete `attribute_names` from the item `item_name`.

    `attribute_names` must not be empty, because that request would delete the entire item.
    """
    assert attribute_names
    attribute_parameters = (
        f"Attribute.{attribute_number}.Name={_percent_encode(attribute_name)}"
        for attribute_number, attribute_name in enumerate(attribute_names, 1)
    )
    return [f"ItemName={_percent_encode(item_name)}", *attribute_parameters]


def build_form(parameters_per_item: Sequence[list[str]]) -> list[str]:
    return [
        f"Item.{item_number}.{parameter}"
        for item_number, item_parameters in enumerate(parameters_per_item, 1)
        for parameter in item_parameters
    ]


def estimate_form_bytes(item_parameters: list[str]) -> int:
    return sum(map(len, item_parameters)) + len(item_parameters) * len("&Item.25.")


def _percent_encode(parameter_text: str) -> str:
    return (
        parameter_text.replace(":", "%3A")
        if _is_unreserved_or_colon(parameter_text)
        else quote(parameter_text, safe="")
    )


def _move_form_to_context(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    context["form"] = params.pop("Form", [])


class _Signer(auth.SigV2Auth):  # type: ignore[misc]
    """A Signature Version 2 signer that reuses the canonical query string as the request body."""

    def add_auth(self, request: Any) -> None:
        if self.credentials is None:
            raise NoCredentialsError
        fields = {
            **request.data,
            "AWSAccessKeyId": self.credentials.access_key,
            "SignatureVersion": "2",
            "SignatureMethod": "HmacSHA256",
            "Timestamp": time.strftime(auth.ISO8601, time.gmtime()),
        }
        if self.credentials.token:
            fields["SecurityToken"] = self.credentials.token
        parameters = [f"{field_name}={_percent_encode(str(field_value))}" for field_name, field_value in fields.items()]
        # No parameter name is a prefix of another, so sorting the `name=value` strings sorts them by name.
        body = "&".join(sorted(parameters + request.context["form"]))
        url = urlsplit(request.url)
        string_to_sign = f"{request.method}\n{url.netloc}\n{url.path or '/'}\n{body}"
        digest = hmac.digest(self.credentials.secret_key.encode(), string_to_sign.encode(), "sha256")
        request.data = f"{body}&Signature={_percent_encode(base64.b64encode(digest).decode())}".encode()


auth.AUTH_TYPE_MAPS[_SIGNER_NAME] = _Signer
