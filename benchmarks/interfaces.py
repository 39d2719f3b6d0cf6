"""Entry point that runs the pipeline in $XFER_PIPELINES through the Dagster CLI or the Python API.

The Dagster CLI loads this module as a code location. As a script, it executes the job in process.
"""

import os
import sys
from pathlib import Path

import dagster as dg

from xfer_assets import build_definitions, load_pipelines

[pipeline] = load_pipelines(Path(os.environ["XFER_PIPELINES"]))
defs = dg.Definitions.merge(build_definitions(pipeline), dg.Definitions(executor=dg.in_process_executor))

if __name__ == "__main__":
    partition_key, *asset_names = sys.argv[1:]
    defs.resolve_job_def(pipeline.job_name).execute_in_process(
        partition_key=partition_key,
        asset_selection=[dg.AssetKey.from_user_string(asset_name) for asset_name in asset_names] or None,
    )
