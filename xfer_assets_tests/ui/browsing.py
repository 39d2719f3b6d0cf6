"""Dagster UI actions and wait helpers for the browser tests."""

import os
import re
from functools import partial
from pathlib import Path

from playwright.sync_api import expect

from xfer_assets_tests.support import polling

TIMEOUT_SECONDS = 120

wait_until = partial(polling.wait_until, timeout_seconds=TIMEOUT_SECONDS, interval_seconds=0.2)


def assert_visible(page, expected_text):
    expect(page.get_by_text(expected_text).filter(visible=True).first).to_be_visible()


def take_screenshot(page, screenshot_name):
    if output_directory := os.environ.get("XFER_SCREENSHOTS"):
        page.wait_for_timeout(1500)  # wait for the fade-in animation
        page.screenshot(path=Path(output_directory, f"{screenshot_name}.png"))


class DagsterUi:
    def __init__(self, page, url):
        self.page, self._base_url = page, url.removesuffix("/assets")

    def open_page(self, url_path):
        self.page.goto(self._base_url + url_path)

    def materialize_group(self, group_name, first_partition, last_partition=None):
        """Materialize `group_name`: a single partition as a run, or a range to `last_partition` as a backfill."""
        self.open_page(f'/asset-groups~group:"{group_name}"')
        self.page.get_by_role("button", name=re.compile(r"Materialize (all|\()")).click()
        dialog = self.page.get_by_role("dialog")
        partition_input = dialog.get_by_role("textbox").first
        partition_input.fill(f"[{first_partition}...{last_partition}]" if last_partition else str(first_partition))
        partition_input.blur()
        dialog.get_by_role("button", name="Launch backfill" if last_partition else "Launch 1 run").click()
        expect(dialog).to_be_hidden()

    def assert_partition_metadata(self, asset_path, partition, **expected_metadata):
        """Open `partition` of `asset_path`, and assert that the page shows `expected_metadata`."""
        self.open_page(f"/assets/{asset_path}?view=partitions&partition={partition}")
        for metadata_key, expected_text in expected_metadata.items():
            row = self.page.get_by_role("row").filter(has=self.page.get_by_text(metadata_key, exact=True)).first
            expect(row.get_by_role("cell").nth(1)).to_have_text(expected_text)

    def open_check_partitions(self, asset_path, check_name):
        self.open_page(f"/assets/{asset_path}?view=checks&checkDetail={check_name}")
        assert_visible(self.page, "Execution history")
        self.page.get_by_text("Partitions", exact=True).last.click()
