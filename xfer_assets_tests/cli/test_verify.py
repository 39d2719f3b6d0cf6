"""Tests of `xfer verify`."""

import re
import shutil

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets_tests.support.exports import NOON_UTC, PARTITION_KEY, ExportHarness

FIRST_PARTITION = DailyPartition.from_key(PARTITION_KEY)


def test_absent_first_and_last_partitions_of_an_output_are_reported(db, run_xfer, tmp_path):
    db.orders.insert_one({"at": NOON_UTC})
    export, root = (
        ExportHarness(db, tmp_path).run_job(FIRST_PARTITION.key, (FIRST_PARTITION + 2).key),
        tmp_path / "orders",
    )

    def find_missing_keys(*arguments):
        command_result = run_xfer("verify", root, *arguments)
        missing_keys = re.findall(r"ndjson (\S+)  BAD missing", command_result.output)
        assert command_result.exit_code == bool(missing_keys), command_result.output
        return missing_keys

    for partition in FIRST_PARTITION, FIRST_PARTITION + 2:
        shutil.rmtree(root / f"ndjson/dt={partition}")
    assert find_missing_keys() == [FIRST_PARTITION.key, (FIRST_PARTITION + 2).key]
    assert find_missing_keys("--day", FIRST_PARTITION) == [FIRST_PARTITION.key]
    shutil.rmtree(root / "ndjson")
    assert len(find_missing_keys()) == 3
    export.run_job((FIRST_PARTITION + 3).key, outputs=[])  # the output is now removed deliberately
    assert find_missing_keys() == []
