"""Dagster code location for the demo pipelines."""

import os
import warnings
from pathlib import Path

import dagster as dg

import xfer_assets.defs

# Dagster's code references to the YAML files would emit two BetaWarnings per asset.
warnings.filterwarnings("ignore", category=dg.BetaWarning)


@dg.definitions
def defs() -> dg.Definitions:
    """Load the subdirectories of defs/ listed in XFER_DEMO_SCENARIOS (set by `xfer demo`), or all if it is unset."""
    component_tree = dg.ComponentTree.from_module(xfer_assets.defs, project_root=Path(__file__).parents[1])
    scenario_names = os.environ.get("XFER_DEMO_SCENARIOS")
    definitions = (
        [component_tree.build_defs(scenario_name) for scenario_name in scenario_names.split(",")]
        if scenario_names
        else [component_tree.build_defs()]
    )
    return dg.Definitions.merge(*definitions, dg.Definitions(executor=dg.in_process_executor))
