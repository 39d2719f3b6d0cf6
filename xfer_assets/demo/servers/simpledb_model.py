"""In-memory model of SimpleDB's actions and documented limits. It shares no code with the loader.

Reads are always consistent. Select supports comparisons joined by `and`, `order by` and `limit`.
"""

import operator
import re
import sys
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from xml.sax.saxutils import escape

type RequestFields = dict[str, str]
type AttributePairs = tuple[tuple[str, str], ...]

_NAME_PATTERN = r"(?:`[^`]+`|itemName\(\)|[\w$]+)"
_PREDICATE_PATTERN = rf"({_NAME_PATTERN}) *(?:is not null|([<>!]?=|[<>]) *'((?:[^']|'')*)')"
_SELECT_PATTERN = re.compile(
    rf"select (?P<output>\*|itemName\(\)|count\(\*\)) from (?P<domain>{_NAME_PATTERN})"
    rf"(?: where (?P<where>{_PREDICATE_PATTERN}(?: and {_PREDICATE_PATTERN})*))?"
    rf"(?: order by (?P<order>{_NAME_PATTERN})(?: asc| (?P<desc>desc))?)?(?: limit (?P<limit>\d+))?",
    re.IGNORECASE,
)
_OPERATORS: dict[str, Callable[[str, str], bool]] = {
    "": lambda value, operand: True,
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_XML_TEXT_PATTERN = re.compile("[\t\n\r -\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]*")


def render_element(tag_name: str, xml: str) -> str:
    return f"<{tag_name}>{xml}</{tag_name}>"


def _render_text_element(tag_name: str, text: str) -> str:
    if _XML_TEXT_PATTERN.fullmatch(text):
        return render_element(tag_name, escape(text).replace("\r", "&#13;"))
    return f'<{tag_name} encoding="base64">{b64encode(text.encode()).decode()}</{tag_name}>'


def _render_attributes(pairs: AttributePairs) -> str:
    return "".join(
        render_element("Attribute", _render_text_element("Name", attribute_name) + _render_text_element("Value", value))
        for attribute_name, value in pairs
    )


class ServiceError(Exception):
    def __init__(self, code: str, message: str, status: int = 400) -> None:
        self.code, self.message, self.status = code, message, status

    def to_xml(self) -> str:
        return render_element(
            "Error", render_element("Code", self.code) + _render_text_element("Message", self.message)
        )


def _get_required_field(fields: RequestFields, field_name: str, may_be_empty: bool = False) -> str:
    if field_name not in fields:
        raise ServiceError("MissingParameter", f"The request must contain the parameter {field_name}.")
    if not (fields[field_name] or may_be_empty) or len(fields[field_name].encode()) > 1024:
        raise ServiceError("InvalidParameterValue", f"{field_name} is empty or over 1024 bytes.")
    return fields[field_name]


def _group_numbered_fields(fields: RequestFields, prefix: str) -> list[RequestFields]:
    """Group the `fields` that start with `prefix` by index (Item.1, Item.2, ...), stripping prefix and index."""
    groups: dict[str, RequestFields] = defaultdict(dict)
    for key, value in fields.items():
        if key.startswith(prefix):
            _, index, suffix = key.split(".", 2)
            groups[index][suffix] = value
    return list(groups.values())


def _parse_batch_items(fields: RequestFields) -> list[RequestFields]:
    items = _group_numbered_fields(fields, "Item.")
    if not items:
        raise ServiceError("MissingParameter", "The request must contain an item.")
    if len(items) > 25:
        raise ServiceError("NumberSubmittedItemsExceeded", "The batch exceeds the limit of 25 items.", 409)
    if len({_get_required_field(item, "ItemName") for item in items}) < len(items):
        raise ServiceError("DuplicateItemName", "The batch contains an item name more than once.")
    return items


def _parse_attributes(item: RequestFields) -> list[RequestFields]:
    attributes = _group_numbered_fields(item, "Attribute.")
    if len(attributes) > 256:
        raise ServiceError(
            "NumberSubmittedAttributesExceeded", "The item exceeds the limit of 256 attribute values.", 409
        )
    return attributes


def _apply_put(old_pairs: AttributePairs, item: RequestFields) -> AttributePairs:
    if not (attributes := _parse_attributes(item)):
        raise ServiceError("MissingParameter", "The request must contain an attribute.")
    new_pairs = [
        (sys.intern(_get_required_field(attribute, "Name")), _get_required_field(attribute, "Value", True))
        for attribute in attributes
    ]
    replaced_names = {attribute["Name"] for attribute in attributes if attribute.get("Replace") == "true"}
    pairs = tuple(dict.fromkeys([pair for pair in old_pairs if pair[0] not in replaced_names] + new_pairs))
    if len(pairs) > 256:
        raise ServiceError(
            "NumberItemAttributesExceeded", f"The item has {len(pairs)} values, above the limit of 256.", 409
        )
    return pairs


def _apply_delete(old_pairs: AttributePairs, item: RequestFields) -> AttributePairs:
    deleted_pairs = {
        (_get_required_field(attribute, "Name"), attribute.get("Value")) for attribute in _parse_attributes(item)
    }
    return tuple(pair for pair in old_pairs if deleted_pairs and deleted_pairs.isdisjoint([pair, (pair[0], None)]))


def _check_condition(pairs: AttributePairs, fields: RequestFields) -> None:
    if attribute_name := fields.get("Expected.Name"):
        values = [value for key, value in pairs if key == attribute_name]
        expected_values = [] if fields.get("Expected.Exists") == "false" else [fields["Expected.Value"]]
        if expected_values and not values:
            raise ServiceError("AttributeDoesNotExist", f"Attribute ({attribute_name}) does not exist.", 404)
        if values != expected_values:
            raise ServiceError(
                "ConditionalCheckFailed", f"Attribute ({attribute_name}) does not have the expected value.", 409
            )


@dataclass
class _Domain:
    items: dict[str, AttributePairs] = field(default_factory=dict)
    pair_count: int = 0


class SimpleDb:
    def __init__(self) -> None:
        self.max_domain_pairs = 1e9
        self._domains: dict[str, _Domain] = {}

    def execute_action(self, action: str, fields: RequestFields) -> str:
        """Execute `action` and return the inner XML of its result. An action that raises modifies no state."""
        match action:
            case "CreateDomain":
                self._create_domain(_get_required_field(fields, "DomainName"))
            case "DeleteDomain":
                self._domains.pop(_get_required_field(fields, "DomainName"), None)
            case "ListDomains":
                return "".join(render_element("DomainName", domain_name) for domain_name in self._domains)
            case "DomainMetadata":
                domain = self._get_domain(fields)
                count_xml = render_element("ItemCount", str(len(domain.items)))
                return count_xml + render_element("AttributeValueCount", str(domain.pair_count))
            case "GetAttributes":
                pairs = self._get_domain(fields).items.get(_get_required_field(fields, "ItemName"), ())
                attribute_names = {value for key, value in fields.items() if key.startswith("AttributeName.")}
                return _render_attributes(
                    tuple(pair for pair in pairs if not attribute_names or pair[0] in attribute_names)
                )
            case "PutAttributes" | "DeleteAttributes":
                self._apply_changes(action, self._get_domain(fields), [fields])
            case "BatchPutAttributes" | "BatchDeleteAttributes":
                self._apply_changes(action, self._get_domain(fields), _parse_batch_items(fields))
            case "Select":
                return self._execute_select(fields)
            case _:
                raise ServiceError("InvalidAction", f"The action {action} is not valid.")
        return ""

    def _create_domain(self, domain_name: str) -> None:
        if not re.fullmatch(r"[\w.-]{3,255}", domain_name, re.ASCII):
            raise ServiceError("InvalidParameterValue", f"Value ({domain_name}) for DomainName is invalid.")
        if domain_name not in self._domains and len(self._domains) == 250:
            raise ServiceError("NumberDomainsExceeded", "The account has reached the limit of 250 domains.", 409)
        self._domains.setdefault(domain_name, _Domain())

    def _get_domain(self, fields: RequestFields) -> _Domain:
        if (domain_name := _get_required_field(fields, "DomainName")) not in self._domains:
            raise ServiceError("NoSuchDomain", "The specified domain does not exist.")
        return self._domains[domain_name]

    def _apply_changes(self, action: str, domain: _Domain, items: list[RequestFields]) -> None:
        apply_change = _apply_put if "Put" in action else _apply_delete
        changed_items, pair_count_delta = {}, 0
        for item in items:
            old_pairs = domain.items.get(item_name := _get_required_field(item, "ItemName"), ())
            _check_condition(old_pairs, item)
            changed_items[item_name] = apply_change(old_pairs, item)
            pair_count_delta += len(changed_items[item_name]) - len(old_pairs)
        if domain.pair_count + pair_count_delta > self.max_domain_pairs:
            raise ServiceError("NumberDomainAttributesExceeded", "The domain's attribute limit is exceeded.", 409)
        domain.pair_count += pair_count_delta
        domain.items |= changed_items
        for item_name in [item_name for item_name, pairs in changed_items.items() if not pairs]:
            del domain.items[item_name]

    def _execute_select(self, fields: RequestFields) -> str:
        if not (query := _SELECT_PATTERN.fullmatch(fields.get("SelectExpression", ""))):
            raise ServiceError("InvalidQueryExpression", "The fake server does not support this SelectExpression.")
        limit, offset = int(query["limit"] or 100), int(fields.get("NextToken", 0))
        if not 1 <= limit <= 2500:
            raise ServiceError("InvalidParameterValue", f"The limit must be from 1 to 2500, got {limit}.")
        matching_items = _find_matching_items(self._get_domain({"DomainName": query["domain"].strip("`")}), query)
        if query["output"].lower() == "count(*)":
            count_xml = _render_attributes((("Count", str(len(matching_items))),))
            return render_element("Item", render_element("Name", "Domain") + count_xml)
        page, page_character_count = [], 0
        for item_name in islice(matching_items, offset, offset + limit):
            pairs = matching_items[item_name] if query["output"] == "*" else ()
            page.append(render_element("Item", _render_text_element("Name", item_name) + _render_attributes(pairs)))
            if (page_character_count := page_character_count + len(page[-1])) > 1_000_000:
                break
        next_offset = offset + len(page)
        return "".join(page) + (
            render_element("NextToken", str(next_offset)) if next_offset < len(matching_items) else ""
        )


def _find_matching_items(domain: _Domain, query: re.Match[str]) -> dict[str, AttributePairs]:
    def get_attribute_values(item_name: str, attribute: str) -> list[str]:
        if attribute == "itemName()":
            return [item_name]
        return [value for key, value in domain.items[item_name] if key == attribute.strip("`")]

    predicates = re.findall(_PREDICATE_PATTERN, query["where"] or "", re.IGNORECASE)
    sort_attribute = query["order"]
    if sort_attribute and sort_attribute.strip("`") not in [predicate[0].strip("`") for predicate in predicates]:
        raise ServiceError("InvalidSortExpression", "The sort attribute must be in a predicate.")
    if not predicates:
        return domain.items
    item_names = [
        item_name
        for item_name in domain.items
        if all(
            any(
                _OPERATORS[operator_symbol](value, operand.replace("''", "'"))
                for value in get_attribute_values(item_name, attribute)
            )
            for attribute, operator_symbol, operand in predicates
        )
    ]
    if sort_attribute:
        item_names.sort(
            key=lambda item_name: min(get_attribute_values(item_name, sort_attribute)), reverse=bool(query["desc"])
        )
    return {item_name: domain.items[item_name] for item_name in item_names}
