"""Preparation for the commands that load pipelines, before they import Dagster."""

import warnings


def prepare_pipeline_command() -> None:
    """Suppress warnings, and start the workers, which import their modules while the caller imports Dagster."""
    from xfer_assets.engine.pool import prestart_workers

    warnings.simplefilter("ignore")  # Dagster's beta warnings are relevant only to developers
    prestart_workers("xfer_assets.datasets.dataset", "xfer_assets.stores.objects.s3", "pymongo")
