"""Parsing of ambiguous YAML scalars by `xfer run` and by a Dagster project."""

import importlib
import secrets
from datetime import date

import dagster as dg
import pytest

from xfer_assets import MongoLoad, load_pipelines
from xfer_assets.errors import XferError

PIPELINE_TEMPLATE = """\
type: xfer_assets.MongoLoad
attributes:
  name: {name}
  start_date: 2024-01-01
  source: {{path: members.csv}}
  destination: {{database: crm, collection: members}}
  {setting}
"""


@pytest.fixture(params=["file", "project"])
def load_pipeline(request, tmp_path, monkeypatch):
    """Return a function that loads a two-pipeline file and returns the second pipeline, which has `setting`."""

    def load_second_pipeline(setting):
        package_name = f"project_{secrets.token_hex(4)}"
        (directory := tmp_path / package_name / "members").mkdir(parents=True)
        (directory.parent / "__init__.py").touch()
        (defs_path := directory / "defs.yaml").write_text(
            f"{PIPELINE_TEMPLATE.format(name='first', setting='')}---\n"
            + PIPELINE_TEMPLATE.format(name="second", setting=setting)
        )
        if request.param == "file":
            return load_pipelines(defs_path)[1]
        monkeypatch.syspath_prepend(tmp_path)
        tree = dg.ComponentTree.from_module(importlib.import_module(package_name), tmp_path)
        try:
            pipelines = tree.get_all_components(of_type=MongoLoad)
        except Exception as error:
            raise error.__cause__ or error from None
        return next(pipeline for pipeline in pipelines if pipeline.name == "second")

    return load_second_pipeline


@pytest.mark.parametrize(
    ("condition", "hint"),
    [
        ("country: {$ne: NO}", "true or false"),
        ("zip: 01234", "plain digits"),
        ("opens: 12:30", "plain digits"),
        ("total: {$lt: 1e6}", "plain digits"),
        ("status:stale", "space after the colon"),
        ('at: {$gte: ISODate("2024-01-01")}', "Extended JSON"),
        ("name: /^test/", "regex"),
    ],
)
def test_ambiguous_yaml_filter_is_rejected(load_pipeline, condition, hint):
    with pytest.raises(XferError, match=f"defs.yaml:15: .*{hint}"):
        load_pipeline(f"before: {{remove: {{{condition}}}}}")


def test_filter_preserves_dates_keys_and_quoted_strings(load_pipeline):
    filter_yaml = '{at: 2024-03-01, on: true, 010: "NO", n: 0, x: 0.5, p: {$numberDecimal: 1.10}}'
    assert load_pipeline(f"before: {{remove: {filter_yaml}}}").before.remove == {
        "at": date(2024, 3, 1),
        "on": True,
        "010": "NO",
        "n": 0,
        "x": 0.5,
        "p": {"$numberDecimal": "1.10"},
    }


def test_constant_column_preserves_its_literal_text(load_pipeline):
    literals = ["NO", "010", "1.10", "12:30"]
    columns = ", ".join(f"{{name: c{index}, type: string, value: {literal}}}" for index, literal in enumerate(literals))
    assert [column.value for column in load_pipeline(f"columns: [{columns}]").columns] == literals


def test_settings_parse_leading_zeros_as_decimal_and_no_as_false(load_pipeline):
    pipeline = load_pipeline("error_limit: {records: 010}\n  automate: no")
    assert (pipeline.error_limit.records, pipeline.automate) == (10, False)
