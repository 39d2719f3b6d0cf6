import pytest

from xfer_assets_tests.support.exports import ExportHarness


@pytest.fixture
def export_harness(db, tmp_path):
    return ExportHarness(db, tmp_path / "exports")
