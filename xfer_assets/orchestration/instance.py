"""The Dagster instance: default settings, and the instance that `xfer run` records to."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
import yaml

from xfer_assets.engine.temporary_directory import create_temporary_directory
from xfer_assets.errors import XferError

DAGSTER_INSTANCE_YAML = """\
telemetry:
  enabled: false

run_monitoring:
  enabled: true
"""


@contextmanager
def open_instance() -> Iterator[dg.DagsterInstance]:
    if os.environ.get("DAGSTER_HOME"):
        with _load_home_instance() as instance:
            yield instance
    else:  # Dagster's own temporary directory would leak after a SIGKILL
        with create_temporary_directory() as directory, create_temporary_instance(directory) as instance:
            yield instance


def create_temporary_instance(directory: Path) -> dg.DagsterInstance:
    """Return an in-memory instance that stores only run status events and failed checks.

    Callers read the other events from the run's result. Storing them costs CPU time and memory for each partition.
    """
    instance = dg.DagsterInstance.ephemeral(str(directory))
    instance.should_store_event = _should_store_event  # type: ignore[method-assign]
    return instance


def _should_store_event(event: dg.EventLogEntry) -> bool:
    if not event.dagster_event:
        return False
    event_data = event.dagster_event.event_specific_data
    return event.dagster_event.is_job_event or (
        isinstance(event_data, dg.AssetCheckEvaluation) and not event_data.passed
    )


def _load_home_instance() -> dg.DagsterInstance:
    hint = f"Check DAGSTER_HOME={os.environ['DAGSTER_HOME']!r}."
    try:
        return dg.DagsterInstance.get()
    except yaml.YAMLError:  # the error's message could quote a secret
        raise XferError("$DAGSTER_HOME/dagster.yaml is not valid YAML", hint) from None
    except dg.DagsterError as error:
        raise XferError(" ".join(str(error).split()), hint) from None
