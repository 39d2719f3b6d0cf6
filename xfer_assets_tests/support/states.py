"""Queries for the partition states and sensor requests of a pipeline file."""

import json

import dagster as dg

from xfer_assets import build_definitions
from xfer_assets.orchestration.loader import load_pipelines


def read_unhealthy_ranges(run_xfer, pipeline_file):
    """Return the (asset, state, first key, last key) of each range that `xfer status` reports as due and not ok."""
    ranges_by_asset = json.loads(run_xfer("status", pipeline_file, "--json").stdout)["assets"]
    return {
        (asset_name, status_range["state"], status_range["first"], status_range["last"])
        for asset_name, status_ranges in ranges_by_asset.items()
        for status_range in status_ranges
        if status_range["due"] and status_range["state"] != "ok"
    }


def run_catch_up_tick(pipeline_file, pipeline_name, cursor=None):
    """Evaluate the sensor `<pipeline_name>_catch_up`, execute its requests, and return the tick's result."""
    definitions = build_definitions(*load_pipelines(pipeline_file))
    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance, cursor, definitions=definitions)
        tick = definitions.resolve_sensor_def(f"{pipeline_name}_catch_up").evaluate_tick(context)
        for request in tick.run_requests:
            definitions.resolve_job_def(f"{pipeline_name}_job").execute_in_process(
                instance=instance,
                partition_key=request.partition_key,
                asset_selection=request.asset_selection,
                tags={**request.tags, "dagster/sensor_name": f"{pipeline_name}_catch_up"},
                raise_on_error=False,
            )
    return tick
