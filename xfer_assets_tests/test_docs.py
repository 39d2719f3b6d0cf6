"""Consistency of the documentation with the implementation."""

import re
from datetime import timedelta
from importlib import import_module

import pytest
from pydantic import BaseModel

import xfer_assets
from xfer_assets.datasets.dataset import Dataset
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.formats.registry import FORMAT_CLASSES
from xfer_assets.io_managers.object_store import ObjectIOManager
from xfer_assets.orchestration.config import iter_model_types
from xfer_assets.orchestration.loader import list_component_names
from xfer_assets.orchestration.pipeline import Pipeline
from xfer_assets.stores.objects import parse_location
from xfer_assets_tests.io_managers.test_contract import read_stored_ids, write_partition
from xfer_assets_tests.support.docs import REPOSITORY_ROOT, extract_code_blocks
from xfer_assets_tests.support.shards import IdRangeShard

PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def iter_setting_names(model: type[BaseModel]):
    for field_name, field in model.model_fields.items():
        yield field.alias or field_name
        for nested_model in iter_model_types(field.annotation):
            if nested_model is not model:
                yield from iter_setting_names(nested_model)


@pytest.mark.parametrize("component_name", list_component_names())
def test_every_setting_is_documented_on_its_pipeline_page_or_a_linked_page(component_name):
    [page] = [path for path in PAGES if path.read_text().startswith(f"# {component_name}\n")]
    links = re.findall(r"\]\(([\w-]+\.md)", page.read_text())
    page_text = "".join(path.read_text() for path in [page, *(page.with_name(link) for link in links)])
    documented_words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page_text))))
    component = getattr(xfer_assets, component_name)
    assert issubclass(component, Pipeline)
    assert set(iter_setting_names(component)) - documented_words == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("example", extract_code_blocks("docs/mongo-export.md"))
def test_export_examples_run(example, db, s3, run_xfer, tmp_path):
    partition = DailyPartition.get_today() - 2
    timestamp = partition.start + timedelta(hours=12)
    db.orders.insert_one({"created_at": timestamp, "updated_at": timestamp, "paid_at": timestamp, "status": "paid"})
    pipeline_yaml = example.replace("shop", db.name).replace("s3://lake/exports", s3)
    (tmp_path / "orders.yaml").write_text(pipeline_yaml)
    assert run_xfer("run", tmp_path / "orders.yaml", "--day", partition).output.count("1 day, 1 row,") == 2


def test_custom_format_requires_one_module_and_one_registry_entry(tmp_path, monkeypatch, run_xfer):
    [code] = extract_code_blocks("docs/architecture.md", "python")
    (tmp_path / "hex.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    format_class = import_module("hex").HexFormat
    monkeypatch.setitem(FORMAT_CLASSES, "hex", "hex:HexFormat")
    io_manager = ObjectIOManager(Dataset(parse_location(f"{tmp_path}/items/hex")), format_class())
    assert write_partition(io_manager, IdRangeShard(range(3))).location.endswith("items.hex.gz")
    assert read_stored_ids(io_manager) == [0, 1, 2]
    assert "ok 3 rows" in run_xfer("verify", tmp_path / "items").output
