"""Speeds up the creation of Dagster instances, which most tests do at least once."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import dagster as dg
from alembic.script import ScriptDirectory

from xfer_assets.orchestration import instance as instance_module


def cache_migration_scripts():
    """Load Dagster's Alembic revision files once per process. By default each new instance reloads them."""
    load_directory, directory_by_location = ScriptDirectory.from_config, {}

    def get_directory(config):
        location = config.get_main_option("script_location")
        if location not in directory_by_location:
            directory_by_location[location] = load_directory(config)
        return directory_by_location[location]

    ScriptDirectory.from_config = get_directory


def _create_run_without_snapshots(instance, job_def, execution_plan, **run_fields):
    """Only the UI reads the snapshots of a job and its plan. They take a tenth of the time of a small run."""
    step_keys = execution_plan.step_keys_to_execute
    return instance.add_run(dg.DagsterRun(job_def.name, step_keys_to_execute=step_keys, **run_fields))


@contextmanager
def reuse_temporary_instances(shared_directory):
    """Pool the instances of `create_temporary_instance`. They store no asset events, so runs stay independent."""
    create_instance, idle_instances = instance_module.create_temporary_instance, []

    @contextmanager
    def open_pooled_instance(directory):
        try:
            instance = idle_instances.pop()
        except IndexError:
            instance = stack.enter_context(create_instance(shared_directory))
            # Each step calls these methods for its inputs and checks, and the results are always empty.
            empty_result = instance.fetch_observations(dg.AssetKey("any"), limit=1)
            instance.fetch_observations = instance.fetch_materializations = lambda *_, **__: empty_result
            instance.get_asset_records = lambda *_, **__: []
            instance.create_run_for_job = partial(_create_run_without_snapshots, instance)
        try:
            yield instance
        finally:
            idle_instances.append(instance)

    with ExitStack() as stack, mock.patch.object(instance_module, "create_temporary_instance", open_pooled_instance):
        yield
