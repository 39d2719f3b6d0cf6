"""Dagster component support: attribute schemas, template rendering and scaffolding."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from graphlib import CycleError
from pkgutil import resolve_name
from typing import Annotated, Any

import dagster as dg
import jinja2
from pydantic import BaseModel, Field, SkipValidation, create_model

from xfer_assets.errors import XferError

_TEMPLATE_SCHEMA = {"type": "string", "pattern": r"\{\{"}


class _AttributesModel(BaseModel):
    @classmethod
    def model_json_schema(cls, *arguments: Any, **options: Any) -> dict[str, Any]:
        schema: dict[str, Any] = _allow_templates(super().model_json_schema(*arguments, **options))
        return schema


def _allow_templates(schema: Any) -> Any:
    """Return `schema` with a template string allowed for each number, boolean and enum."""
    if isinstance(schema, list):
        return list(map(_allow_templates, schema))
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "string" and {"enum", "const"} & set(schema):
        # Unlike anyOf, if/else preserves the validation message that lists the allowed values.
        return _get_schema_annotations(schema) | {"type": "string", "if": _TEMPLATE_SCHEMA, "else": schema}
    member_schemas = schema.get("anyOf", [schema])
    if any(member_schema.get("type") in ("integer", "number", "boolean") for member_schema in member_schemas):
        return _get_schema_annotations(schema) | {"anyOf": [*member_schemas, _TEMPLATE_SCHEMA]}
    return {key: _allow_templates(subschema) for key, subschema in schema.items()}


def _get_schema_annotations(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: schema[key] for key in ("title", "description", "default") if key in schema}


@cache
def create_attributes_model(settings_class: type[BaseModel]) -> type[BaseModel]:
    """Return a model of `settings_class` for `dg` that skips validation, which runs after template rendering."""
    fields: dict[str, Any] = {
        field_name: (Annotated[field.rebuild_annotation(), SkipValidation], _create_optional_field(field))
        for field_name, field in settings_class.model_fields.items()
    }
    required_names = [field_name for field_name, field in settings_class.model_fields.items() if field.is_required()]
    if "job" in settings_class.model_fields:  # a DataX job file supplies `source` and `destination`
        required_names = [field_name for field_name in required_names if field_name not in ("source", "destination")]
    schema: dict[str, Any] = {"additionalProperties": False, "required": required_names}
    model_config = {"extra": "allow", "json_schema_extra": schema}
    return create_model(settings_class.__name__, __base__=_AttributesModel, __cls_kwargs__=model_config, **fields)


def _create_optional_field(field: Any) -> Any:
    if field.is_required() or isinstance(field.default, BaseModel):
        return Field(default_factory=lambda: None, alias=field.alias, description=field.description)
    return Field(field.default, alias=field.alias, description=field.description)


def render_templates(setting: Any, context: dg.ResolutionContext) -> Any:
    """Render the `{{ }}` templates in `setting`, recursively. Other strings are returned unchanged.

    Dagster's own resolution evaluates every string, so "12345" in a filter would silently
    become a number.
    """
    if isinstance(setting, dict):
        return {key: render_templates(element, context) for key, element in setting.items()}
    if isinstance(setting, list):
        return [render_templates(element, context) for element in setting]
    if not (isinstance(setting, str) and "{{" in setting):
        return setting
    return _render_template(setting, context)


def _render_template(template: str, context: dg.ResolutionContext) -> str:
    expression_values: list[Any] = []

    def record_expression_value(expression_value: Any) -> Any:
        expression_values.append(expression_value)
        return expression_value

    try:
        environment = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=record_expression_value)
        rendered_text = environment.from_string(template).render(**context.scope)
    except Exception as error:
        error_message = str(error).strip().rpartition("\n")[2]
        raise XferError(f"Cannot expand the template {template!r}: {error_message}") from None
    # `env.NAME` is None if unset, which a filter or `~` converts to text that none of the inputs contains.
    env_values = {env_name: os.environ.get(env_name) for env_name in re.findall(r"\benv\.(\w+)", template)}
    unset_env_names = [env_name for env_name, env_value in env_values.items() if env_value is None]
    input_text = " ".join([template, *filter(None, env_values.values())])
    has_converted_none = unset_env_names and rendered_text.lower().count("none") > input_text.lower().count("none")
    if has_converted_none or any(expression_value is None for expression_value in expression_values):
        hint = f"Set {', '.join(unset_env_names) or 'the variable that it references'}."
        raise XferError(f"The template {template!r} has no value", hint)
    return rendered_text


@contextmanager
def translate_definition_errors() -> Iterator[None]:
    """Convert an invalid Dagster definition, or a cycle of asset keys, to `XferError`."""
    try:
        yield
    except dg.DagsterInvalidDefinitionError as error:
        raise XferError(str(error)) from None
    except CycleError as error:
        cycle_text = " -> ".join(key.to_user_string() for key in error.args[1])
        raise XferError(f"The asset dependencies contain a cycle: {cycle_text}", "Check `deps`.") from None


@contextmanager
def exit_on_definition_error() -> Iterator[None]:
    """Under `dg check defs`, exit on a definition error with its message and no stack trace."""
    try:
        yield
    except (XferError, dg.DagsterInvalidDefinitionError) as error:
        if os.environ.get("DAGSTER_IS_DEFS_VALIDATION_CLI"):
            raise SystemExit(f"Error: {error}") from None
        raise


class ExampleScaffolder(dg.Scaffolder):
    """Writes the component's example for `dg scaffold defs`, named after the target directory."""

    def scaffold(self, request: dg.ScaffoldRequest) -> None:
        component_class = resolve_name(request.type_name)
        pipeline_name = request.target_path.stem.replace("-", "_")
        dg.scaffold_component(request, component_class.build_example_attributes(pipeline_name))
