"""A Signature Version 4 verifier that follows AWS's "Create a signed AWS API request", and uses no AWS library."""

import hmac
import re
from hashlib import sha256
from urllib.parse import quote, unquote

_AUTHORIZATION_PATTERN = re.compile(
    r"AWS4-HMAC-SHA256 Credential=[^/]+/(?P<scope>[^,]+), ?SignedHeaders=(?P<names>[^,]+), ?"
    r"Signature=(?P<signature>\w+)"
)


def is_signature_valid(method, target, headers, body, secret_key, region, service):
    """Verify a request as it was received. `target` is its path and query."""
    headers = {header_name.lower(): " ".join(header_value.split()) for header_name, header_value in headers.items()}
    authorization = _AUTHORIZATION_PATTERN.fullmatch(headers["authorization"])
    signed_names = authorization["names"].split(";")
    path, _, query = target.partition("?")
    parameters = (parameter.partition("=")[::2] for parameter in query.split("&") if parameter)
    encoded_parameters = sorted([quote(unquote(component), safe="") for component in pair] for pair in parameters)
    payload_hash = sha256(body).hexdigest()
    canonical_request = [
        method,
        quote(path),  # every service but S3 encodes the path a second time
        "&".join(map("=".join, encoded_parameters)),
        "".join(f"{header_name}:{headers[header_name]}\n" for header_name in sorted(signed_names)),
        ";".join(sorted(signed_names)),
        payload_hash,
    ]
    scope = [headers["x-amz-date"][:8], region, service, "aws4_request"]
    request_hash = sha256("\n".join(canonical_request).encode()).hexdigest()
    string_to_sign = "\n".join(["AWS4-HMAC-SHA256", headers["x-amz-date"], "/".join(scope), request_hash])
    digest = f"AWS4{secret_key}".encode()
    for message in (*scope, string_to_sign):
        digest = hmac.digest(digest, message.encode(), "sha256")
    return (
        authorization["signature"] == digest.hex()
        and authorization["scope"] == "/".join(scope)
        and all(
            header_name in signed_names
            for header_name in headers
            if header_name == "host" or header_name.startswith("x-amz-")
        )
        and headers.get("x-amz-content-sha256", payload_hash) == payload_hash
    )
