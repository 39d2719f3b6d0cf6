"""A SimpleDB domain. Items are written in concurrent batches, and every response is awaited."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from typing import Any

from more_itertools import constrained_batches

from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.errors import XferError
from xfer_assets.formats.simpledb_items import MAX_ATTRIBUTE_PAIRS, SimpleDbItem
from xfer_assets.stores import aws
from xfer_assets.stores.simpledb import client as simpledb_client
from xfer_assets.stores.simpledb.limiter import AimdLimiter

_MAX_BATCH_ITEM_COUNT = 25
_MAX_FORM_BYTES = 1_000_000 - 10_000  # 10 kB is reserved for the signature and a session token
_ITEM_ERROR_CODES = {"InvalidParameterValue", "NumberItemAttributesExceeded", "NumberSubmittedAttributesExceeded"}
_DOMAIN_FULL_CODES = {"NumberDomainAttributesExceeded", "NumberDomainBytesExceeded"}
_CONDITION_FAILED_CODES = {"ConditionalCheckFailed", "AttributeDoesNotExist"}

type BatchEntry = tuple[int, list[str]]  # an item's index and its parameters


def is_within_request_limit(item: SimpleDbItem) -> bool:
    """Return whether `item` fits in one request: percent-encoding can make a valid item too large."""
    is_within_half_pair_limit = len(item.attribute_pairs) <= MAX_ATTRIBUTE_PAIRS // 2
    return (
        is_within_half_pair_limit
        or simpledb_client.estimate_form_bytes(simpledb_client.build_put_parameters(item)) <= _MAX_FORM_BYTES
    )


@cache
def _get_limiter(client: Any, domain_name: str) -> AimdLimiter:
    """Return the process-wide limiter for `domain_name`, so later batches reuse its concurrency limit."""
    return AimdLimiter(simpledb_client.MAX_CONNECTION_COUNT)


@dataclass(frozen=True)
class Domain:
    name: str

    def __str__(self) -> str:
        return f"the SimpleDB domain {self.name}"

    def create_if_missing(self) -> None:
        """Create the domain only if it does not exist, so loading does not require the CreateDomain permission."""
        if self._call_read_operation("domain_metadata", DomainName=self.name) is None:
            self._call_operation("create_domain", DomainName=self.name)

    def is_empty(self) -> bool:
        query = f"select itemName() from `{self.name}` limit 1"
        response = self._call_read_operation("select", SelectExpression=query, ConsistentRead=True) or {}
        return not (response.get("Items") or response.get("NextToken"))

    def get_attribute(self, item_name: str, attribute_name: str) -> str | None:
        response = self._call_read_operation(
            "get_attributes", DomainName=self.name, ItemName=item_name, ConsistentRead=True
        )
        pairs = (response or {}).get("Attributes", [])
        return next((pair["Value"] for pair in pairs if pair["Name"] == attribute_name), None)

    def compare_and_set(self, item_name: str, attribute_name: str, new_value: str, expected: str | None) -> bool:
        """Atomically set `attribute_name` to `new_value` if it equals `expected`. Return True on success.

        If `expected` is None, the attribute must be absent.
        """
        condition = {"Exists": False} if expected is None else {"Value": expected}
        try:
            self._call_operation(
                "put_attributes",
                DomainName=self.name,
                ItemName=item_name,
                Attributes=[{"Name": attribute_name, "Value": new_value, "Replace": True}],
                Expected={"Name": attribute_name, **condition},
            )
        except aws.RequestError as error:
            if error.code == "NoSuchDomain":
                self.create_if_missing()
                return self.compare_and_set(item_name, attribute_name, new_value, expected)
            if error.code not in _CONDITION_FAILED_CODES:
                raise
            # An earlier attempt may have succeeded although its response was lost.
            return self.get_attribute(item_name, attribute_name) == new_value
        return True

    def put_items(self, items: Sequence[SimpleDbItem], delete_null_attributes: bool = True) -> dict[int, str]:
        """Replace the attributes of `items`, and return the error message of each rejected item by index.

        Null attributes are deleted first: their stored values could make an item exceed its attribute limit.
        """
        errors_by_index: dict[int, str] = {}
        max_null_attribute_count = (
            max((len(item.null_attributes) for item in items), default=0) if delete_null_attributes else 0
        )
        for offset in range(0, max_null_attribute_count, MAX_ATTRIBUTE_PAIRS):  # an item may occur only once per batch
            delete_entries = (
                (index, simpledb_client.build_delete_parameters(item.name, attribute_names))
                for index, item in enumerate(items)
                if (attribute_names := item.null_attributes[offset : offset + MAX_ATTRIBUTE_PAIRS])
            )
            errors_by_index |= self._send_batches("batch_delete_attributes", delete_entries)
        put_entries = (
            (index, simpledb_client.build_put_parameters(item))
            for index, item in enumerate(items)
            if index not in errors_by_index
        )
        return errors_by_index | self._send_batches("batch_put_attributes", put_entries)

    def _call_operation(self, operation: str, **arguments: Any) -> dict[str, Any]:
        return aws.call_operation(simpledb_client.get_simpledb_client(), operation, self, **arguments)

    def _call_read_operation(self, operation: str, **arguments: Any) -> dict[str, Any] | None:
        try:
            return self._call_operation(operation, **arguments)
        except aws.RequestError as error:
            if error.code != "NoSuchDomain":
                raise
            return None

    def _send_batches(self, operation: str, entries: Iterator[BatchEntry]) -> dict[int, str]:
        client, stop_event = simpledb_client.get_simpledb_client(), threading.Event()
        limiter = _get_limiter(client, self.name)

        @retry_transient_errors
        def send_batch(batch: Sequence[BatchEntry]) -> None:
            with limiter.acquire_slot(), aws.translate_errors(self):
                if not stop_event.is_set():
                    form = simpledb_client.build_form([parameters for _, parameters in batch])
                    getattr(client, operation)(DomainName=self.name, Form=form)

        def send_batch_and_collect_errors(batch: Sequence[BatchEntry]) -> dict[int, str]:
            """Send `batch` and return errors by item index. A batch fails atomically, so resend each item."""
            try:
                send_batch.retry_with(sleep=stop_event.wait)(batch)
            except aws.RequestError as error:
                if error.code in _DOMAIN_FULL_CODES:
                    raise XferError(error.message, "Distribute the items across more domains.") from None
                if error.code not in _ITEM_ERROR_CODES:
                    raise
                if len(batch) == 1:
                    return {batch[0][0]: error.message}
                return {
                    index: message
                    for entry in batch
                    for index, message in send_batch_and_collect_errors([entry]).items()
                }
            return {}

        batches = constrained_batches(
            entries,
            _MAX_FORM_BYTES,
            _MAX_BATCH_ITEM_COUNT,
            lambda entry: simpledb_client.estimate_form_bytes(entry[1]),
            strict=False,
        )
        executor = ThreadPoolExecutor(simpledb_client.MAX_CONNECTION_COUNT)
        try:
            futures = [executor.submit(send_batch_and_collect_errors, batch) for batch in batches]
            return {index: message for future in as_completed(futures) for index, message in future.result().items()}
        finally:
            stop_event.set()
            executor.shutdown(cancel_futures=True)
