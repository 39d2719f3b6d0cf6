"""The protobuf messages of Datastore keys and backup metadata, declared here so that no App Engine SDK is needed.

Text is declared as bytes, since stored text need not be valid UTF-8.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field is "name number type". A type is a scalar, a message, or a {group}; * marks a repeated field.
_MESSAGE_DEFINITIONS = {
    "Entity": "key 13 bytes",
    "Key": "app 13 bytes, path 14 Path, namespace 20 bytes, database 23 bytes",
    "Path": "element 1 {Element}*",
    "Element": "kind 2 bytes, id 3 int64, name 4 bytes",
    # Metadata
    "Overall": "output 1 Output*",
    "Output": "path 2 bytes, entities 3 int64, size 4 int64",
    "Export": "info 1 Info, kind 2 KindFiles*",
    "Info": "name 1 bytes, start 2 int64",
    "KindFiles": "name 1 bytes, file 2 bytes*",
}


def _build_descriptor_pool() -> descriptor_pool.DescriptorPool:
    field_descriptor: Any = descriptor_pb2.FieldDescriptorProto
    file_descriptor = descriptor_pb2.FileDescriptorProto(name="datastore.proto", syntax="proto2")
    for message_name, fields in _MESSAGE_DEFINITIONS.items():
        message = file_descriptor.message_type.add(name=message_name)
        for field_name, field_number, type_spec in map(str.split, fields.split(",")):
            label = field_descriptor.LABEL_REPEATED if type_spec.endswith("*") else field_descriptor.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(field_number), label=label)
            if (type_name := type_spec.strip("{}*")) in _MESSAGE_DEFINITIONS:
                field.type = field_descriptor.TYPE_GROUP if type_spec.startswith("{") else field_descriptor.TYPE_MESSAGE
                field.type_name = f".{type_name}"
            else:
                field.type = getattr(field_descriptor, f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_descriptor)
    return pool


_DESCRIPTOR_POOL = _build_descriptor_pool()


def get_message_parser(message_name: str) -> Any:
    """Return a function that parses bytes as `message_name` or raises protobuf's `DecodeError`."""
    return message_factory.GetMessageClass(_DESCRIPTOR_POOL.FindMessageTypeByName(message_name)).FromString
