"""Fake SimpleDB HTTP server: signature verification, request size limit, injected latency and 503 responses."""

import asyncio
import base64
import hmac
import json
import os
import random
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote

import uvicorn

from xfer_assets.demo.servers.process import HOST
from xfer_assets.demo.servers.simpledb_model import ServiceError, SimpleDb, render_element

_MAX_REQUEST_BYTES = 1_000_000


@dataclass(frozen=True)
class FaultConfig:
    latency_seconds: float = 0  # delay before each response
    throttle_probability: float = 0  # fraction of requests that receive HTTP 503
    max_concurrent_requests: float = float("inf")  # requests above this concurrency receive HTTP 503
    max_domain_pairs: float = 1e9  # limit on attribute name-value pairs per domain


class Application:
    def __init__(self, secret: str) -> None:
        self._secret, self._model, self._rng = secret, SimpleDb(), random.Random(0)
        self._faults, self._counters, self._active_request_count = FaultConfig(), Counter[str](), 0

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            message = await receive()
            body += message.get("body", b"")
        if scope["method"] == "PUT":
            status, response_text = 200, json.dumps(self._counters)
            self._faults, self._counters = FaultConfig(**json.loads(body)), Counter()
            self._model.max_domain_pairs = self._faults.max_domain_pairs
        else:
            status, response_text = await self._handle_request(body, dict(scope["headers"])[b"host"].decode())
        response_body = response_text.encode()
        headers = [(b"content-length", b"%d" % len(response_body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": response_body})

    async def _handle_request(self, body: bytes, host: str) -> tuple[int, str]:
        self._active_request_count += 1
        self._counters["max_concurrent_requests"] = max(
            self._counters["max_concurrent_requests"], self._active_request_count
        )
        is_throttled = (
            self._active_request_count > self._faults.max_concurrent_requests
            or self._rng.random() < self._faults.throttle_probability
        )
        try:
            await asyncio.sleep(self._faults.latency_seconds)
            if is_throttled:
                raise ServiceError("ServiceUnavailable", "The service is busy. Try again later.", 503)
            if len(body) > _MAX_REQUEST_BYTES:
                raise ServiceError("RequestEntityTooLarge", "The request body exceeds the limit of 1 MB.", 413)
            fields = dict(parse_qsl(body.decode(), keep_blank_values=True))
            self._verify_signature(fields, host)
            action = fields.get("Action", "")
            result_xml = render_element(f"{action}Result", self._model.execute_action(action, fields))
            self._counters[action] += 1
            return 200, render_element(f"{action}Response", result_xml)
        except ServiceError as error:
            self._counters[error.code] += 1
            return error.status, render_element("Response", render_element("Errors", error.to_xml()))
        finally:
            self._active_request_count -= 1

    def _verify_signature(self, fields: dict[str, str], host: str) -> None:
        if not (signature := fields.pop("Signature", None)):
            raise ServiceError("AuthMissingFailure", "The request is not signed.", 403)
        query = "&".join(f"{key}={quote(fields[key], safe='')}" for key in sorted(fields))
        string_to_sign = f"POST\n{host}\n/\n{query}".encode()
        if base64.b64decode(signature) != hmac.digest(self._secret.encode(), string_to_sign, "sha256"):
            raise ServiceError("SignatureDoesNotMatch", "The request signature is invalid.", 403)


if __name__ == "__main__":
    uvicorn.run(
        Application(os.environ["SECRET"]),
        host=HOST,
        port=int(sys.argv[1]),
        lifespan="off",
        log_level="warning",
        timeout_keep_alive=60,
    )
