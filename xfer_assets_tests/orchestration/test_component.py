"""Pipelines as Dagster loads them from a project's defs.yaml."""

from datetime import date

import dagster as dg
import jsonschema
import pytest
from dagster.components.testing import create_defs_folder_sandbox

from xfer_assets import MongoExport, MongoLoad, MongoReport, XferError
from xfer_assets.orchestration.loader import load_pipelines
from xfer_assets.orchestration.pipeline import Pipeline

DEFS_YAML = """\
# Two documents, after a comment.
---
type: xfer_assets.MongoExport
attributes:
  name: orders
  start_date: 2026-12-01
  source: {database: shop, collection: orders, filter: {at: {$gte: 2026-01-01}, tag: "2026-01-01"}}
  destination: exports
---

type: xfer_assets.MongoReport
attributes:
  name: revenue
  start_date: 2026-12-01
  source: {database: shop, collection: orders}
  pipeline: [$match: {at: {$lt: 2026-02-01}}]
  destination: reports
"""


@pytest.fixture
def load_components():
    with create_defs_folder_sandbox() as project:
        directory = project.defs_folder_path / "shop"
        directory.mkdir()

        def load_components(yaml_text):
            (directory / "defs.yaml").write_bytes(yaml_text.encode())
            with project.build_component_tree() as tree:
                return tree.get_all_components(of_type=Pipeline), directory / "defs.yaml"

        yield load_components


@pytest.mark.parametrize("yaml_text", [DEFS_YAML, "\ufeff" + DEFS_YAML.replace("\n", "\r\n")], ids=["lf", "crlf"])
def test_unquoted_date_is_parsed_identically_by_dagster_and_the_cli(load_components, yaml_text):
    (export, report), defs_path = load_components(yaml_text)
    assert isinstance(export, MongoExport) and isinstance(report, MongoReport)
    assert export.source.filter == {"at": {"$gte": date(2026, 1, 1)}, "tag": "2026-01-01"}
    assert report.pipeline == [{"$match": {"at": {"$lt": date(2026, 2, 1)}}}]
    assert [pipeline.model_dump() for pipeline in load_pipelines(defs_path)] == [
        pipeline.model_dump() for pipeline in (export, report)
    ]


@pytest.mark.parametrize(
    ("extra_line", "message"),
    [
        ("timezone: Berlin", "defs.yaml:11: `timezone`: Expected an IANA time zone"),
        ("name: duplicate", "defs.yaml:14: Invalid YAML: the key 'name' is duplicated"),
    ],
)
def test_invalid_yaml_error_includes_file_and_line(load_components, extra_line, message):
    with pytest.raises(Exception, match="Error while loading") as exc_info:
        load_components(DEFS_YAML.replace("name: revenue", f"name: revenue\n  {extra_line}"))
    assert message in str(exc_info.value.__cause__)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nme": "a"}, "Unknown setting `nme`. Did you mean 'name'?"),
        ({"speed": {"workers": 0}}, "`speed.workers`: Input should be greater"),
        ({"distributed": True}, "`distributed` needs `work`"),
    ],
)
def test_invalid_python_setting_raises_the_same_message_as_yaml(settings, message):
    with pytest.raises(XferError) as exc_info:
        MongoLoad(**MongoLoad.build_example_attributes("members") | {"rejects": None} | settings)
    assert str(exc_info.value).startswith(message)


def test_template_is_accepted_for_int_bool_and_enum_settings(tmp_path, monkeypatch):
    for env_name, env_value in {"N": "3", "ON": "true", "COMPRESSION": "zstd"}.items():
        monkeypatch.setenv(env_name, env_value)
    attributes = MongoExport.build_example_attributes("orders") | {
        "speed": {"workers": "{{ env.N }}"},
        "automate": "{{ env.ON }}",
        "compression": "{{ env.COMPRESSION }}",
    }
    export = MongoExport.from_attributes(attributes, tmp_path)
    assert (export.speed.workers, export.automate, export.compression) == (3, True, "zstd")
    validator = jsonschema.Draft202012Validator(MongoExport.get_model_cls().model_json_schema())
    assert validator.is_valid(attributes)
    for invalid_settings in ({"speed": {"workers": "many"}}, {"compression": "gz"}, {"nme": "{{ env.N }}"}):
        assert not validator.is_valid(attributes | invalid_settings)


def test_from_attributes_dict_creates_pipeline_without_a_file():
    source = {"database": "shop", "collection": "orders"}
    attributes = {"name": "a", "start_date": "2026-12-01", "source": source, "destination": "b"}
    export = MongoExport.from_attributes_dict(attributes=attributes)
    assert export.asset_key("raw") == dg.AssetKey(["a", "raw"])


def test_json_schema_accepts_the_same_aliases_as_runtime_validation(tmp_path):
    attributes = MongoLoad.build_example_attributes("members") | {"variables": {"region": 7}}
    attributes["columns"] += [{"name": "a", "type": "Boolean"}, {"name": "b", "value": 5}]
    MongoLoad.from_attributes(attributes, tmp_path)
    jsonschema.validate(attributes, MongoLoad.get_model_cls().model_json_schema())


def test_aliased_setting_is_loaded_by_its_yaml_name(load_components):
    yaml_text = DEFS_YAML.replace("  destination: exports\n", "  destination: exports\n  schema: {total: decimal}\n")
    (export, _), defs_path = load_components(yaml_text)
    assert export.schema_pins == load_pipelines(defs_path)[0].schema_pins == {"total": "decimal"}
    assert "schema" in MongoExport.get_model_cls().model_json_schema()["properties"]
