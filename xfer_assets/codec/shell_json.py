"""Translate the syntax of mongosh, the legacy shell and GUI clients to Extended JSON text.

This covers unquoted keys, JavaScript strings and their concatenation, comments, trailing commas, /regex/ literals,
and constructor calls such as `ObjectId("...")`. All other text is unchanged, for the JSON parser to validate.
"""

import base64
import json
import re

STRING_LITERAL_REGEX = r"""(?:"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|`(?:[^`\\]++|\\.)*+`)"""
COMMENT_REGEX = r"(?://[^\r\n]*+|/\*(?:[^*]++|\*(?!/))*+\*/)"
REGEX_LITERAL_REGEX = r"/(?!\*)(?:[^/\\\n\[]++|\\.|\[(?:[^\]\\\n]++|\\.)*+\])++/"

_STRING_REGEX = rf"{STRING_LITERAL_REGEX}(?:\s*+\+\s*+{STRING_LITERAL_REGEX})*+"  # mongosh wraps strings with +
_FLAT_ARGUMENTS_REGEX = rf"""(?:{STRING_LITERAL_REGEX}|[^()"'`]++)*+"""
_TOKEN_PATTERN = re.compile(
    rf"""(?P<text>{_STRING_REGEX})
    | (?:new\s++)?(?P<call>[A-Z][\w.]*+)\s*+
      \((?P<arguments>{_FLAT_ARGUMENTS_REGEX}(?:\({_FLAT_ARGUMENTS_REGEX}\){_FLAT_ARGUMENTS_REGEX})?+)\)
    | (?P<key>[\w$][\w$.]*+)(?=\s*+:)
    | (?P<word>[\w$][\w$.]*+)
    | (?P<ignored>{COMMENT_REGEX}|(?<=[^\s,\[{{]),(?=(?:\s|{COMMENT_REGEX})*+[\]}}]))
    | (?P<pattern>{REGEX_LITERAL_REGEX})(?P<options>[a-z]*+)
    | ["'`/(].*""",  # unterminated literal or call: consuming the remaining input keeps the scan linear
    re.VERBOSE | re.DOTALL,
)
_STRING_LITERAL_PATTERN = re.compile(STRING_LITERAL_REGEX, re.DOTALL)
_ARGUMENT_PATTERN = re.compile(rf"(?:{STRING_LITERAL_REGEX}|\({_FLAT_ARGUMENTS_REGEX}\)|[^,])++", re.DOTALL)
_ESCAPE_PATTERN = re.compile(r'\\x[0-9a-fA-F]{2}|\\.|"', re.DOTALL)
_ESCAPE_REPLACEMENTS = {'"': '\\"', "\\'": "'", "\\`": "`", "\\v": "\\u000b"}
_LOCAL_DATETIME_PATTERN = re.compile(r'"\d{4}-\d\d-\d\d[T ][\d:.]++"')
_KEYWORD_REPLACEMENTS = {"undefined": '{"$undefined":true}', "MinKey": '{"$minKey":1}', "MaxKey": '{"$maxKey":1}'}
_WRAPPER_KEYS_BY_CONSTRUCTOR = {
    "ObjectId": "$oid",
    "UUID": "$uuid",
    "NumberInt": "$numberInt",
    "NumberLong": "$numberLong",
    "Long": "$numberLong",
    "NumberDecimal": "$numberDecimal",
    "Decimal128": "$numberDecimal",
    "Int32": "$numberInt",
    "Double": "$numberDouble",
    "Code": "$code",
    "BSONSymbol": "$symbol",
}


def to_strict_json(shell_text: str) -> str:
    return _TOKEN_PATTERN.sub(_translate_token, shell_text)


def _translate_token(token: re.Match[str]) -> str:
    if token["text"]:
        literals = _STRING_LITERAL_PATTERN.findall(token[0])
        return '"' + "".join(_ESCAPE_PATTERN.sub(_translate_escape, literal[1:-1]) for literal in literals) + '"'
    if token["key"]:
        return f'"{token[0]}"'
    if token["call"]:
        arguments = [to_strict_json(argument.strip()) for argument in _ARGUMENT_PATTERN.findall(token["arguments"])]
        return _translate_constructor_call(token["call"], arguments) or token[0]
    if token["ignored"]:
        return " "
    if token["pattern"]:
        fields = {"pattern": token["pattern"][1:-1], "options": token["options"]}
        return json.dumps({"$regularExpression": fields})
    return _KEYWORD_REPLACEMENTS.get(token[0], token[0])


def _translate_escape(match: re.Match[str]) -> str:
    escape = match[0]
    return f"\\u00{escape[2:]}" if len(escape) == 4 else _ESCAPE_REPLACEMENTS.get(escape, escape)


def _translate_constructor_call(constructor_name: str, arguments: list[str]) -> str | None:
    match constructor_name, arguments:
        case _, [argument] if constructor_name in _WRAPPER_KEYS_BY_CONSTRUCTOR:
            quoted_argument = argument if argument.startswith('"') else f'"{argument}"'
            return f'{{"{_WRAPPER_KEYS_BY_CONSTRUCTOR[constructor_name]}":{quoted_argument}}}'
        case "ISODate", [argument] if _LOCAL_DATETIME_PATTERN.fullmatch(argument):
            return f'{{"$date":{argument[:-1]}Z"}}'
        case "ISODate" | "Date", [argument]:
            return f'{{"$date":{argument}}}'
        case "Timestamp", [seconds, increment] if seconds.startswith("{"):
            return f'{{"$timestamp":{seconds},{increment}}}'
        case "Timestamp", [seconds, increment]:
            return f'{{"$timestamp":{{"t":{seconds},"i":{increment}}}}}'
        case "BinData", [subtype, content] if subtype.isdecimal() and len(subtype) <= 3:
            return f'{{"$binary":{content},"$type":"{int(subtype):02x}"}}'
        case "Binary.createFromBase64", [content, subtype]:
            return _translate_constructor_call("BinData", [subtype, content])
        case "HexData", [subtype, content] if re.fullmatch(r'"(?:[0-9a-fA-F]{2})*+"', content):
            base64_text = base64.b64encode(bytes.fromhex(content[1:-1])).decode()
            return _translate_constructor_call("BinData", [subtype, f'"{base64_text}"'])
        case "MD5", [content]:
            return _translate_constructor_call("HexData", ["5", content])
        case "BSONRegExp", [pattern, options]:
            return f'{{"$regularExpression":{{"pattern":{pattern},"options":{options}}}}}'
        case "DBRef", [collection, document_id]:
            return f'{{"$ref":{collection},"$id":{document_id}}}'
        case "DBRef", [collection, document_id, database]:
            return f'{{"$ref":{collection},"$id":{document_id},"$db":{database}}}'
    return _KEYWORD_REPLACEMENTS.get(constructor_name) if not arguments else None
