"""The schedule and sensor definitions of a pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import dagster as dg

from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.engine.retry import set_retry_deadline
from xfer_assets.errors import XferError
from xfer_assets.stores.mongo.connection import raise_on_lost_connection

_TICK_RETRY_TIMEOUT_SECONDS = 25  # Dagster's tick timeout is 60 s, and a final attempt may take 30 s
type _SensorFunction = Callable[[dg.SensorEvaluationContext], Any]


@dataclass(frozen=True)
class Automation:
    """Defines the schedules and sensors of a pipeline. Their default status is RUNNING if `is_enabled`."""

    pipeline_name: str
    first_partition: DailyPartition
    is_enabled: bool
    resource_keys: set[str]

    def build_daily_schedule(self, job: Any, cron_schedule: str, is_date_partitioned: bool) -> dg.ScheduleDefinition:
        """Build a schedule that requests yesterday's partition if `is_date_partitioned`, otherwise today's."""

        def build_run_request(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
            partition = (
                DailyPartition.from_datetime(context.scheduled_execution_time, self.first_partition.timezone)
                - is_date_partitioned
            )
            if partition < self.first_partition:
                return dg.SkipReason(f"Partition {partition} is before start_date {self.first_partition}.")
            return dg.RunRequest(partition_key=partition.key)

        description = f"Materializes {'yesterday' if is_date_partitioned else 'today'}'s partition."
        return self.define_schedule(job, cron_schedule, description, build_run_request)

    def define_schedule(
        self,
        job: Any,
        cron_schedule: str,
        description: str,
        tick_function: Callable[[dg.ScheduleEvaluationContext], Any],
    ) -> dg.ScheduleDefinition:
        status_enum = dg.DefaultScheduleStatus
        return dg.ScheduleDefinition(
            name=f"{self.pipeline_name}_daily",
            description=description,
            job=job,
            cron_schedule=cron_schedule,
            execution_timezone=self.first_partition.timezone,
            execution_fn=tick_function,
            default_status=status_enum.RUNNING if self.is_enabled else status_enum.STOPPED,
        )

    def define_sensor(
        self, role: str, job: Any, interval_seconds: int, description: str
    ) -> Callable[[_SensorFunction], dg.SensorDefinition]:
        """Return a decorator that defines the sensor `<pipeline_name>_<role>` and translates its `XferError`."""
        status_enum = dg.DefaultSensorStatus

        def create_sensor(tick_function: _SensorFunction) -> dg.SensorDefinition:
            def evaluate_tick(context: dg.SensorEvaluationContext) -> Any:
                try:
                    with set_retry_deadline(_TICK_RETRY_TIMEOUT_SECONDS), raise_on_lost_connection():
                        return tick_function(context)
                except XferError as error:
                    # Dagster wraps other exception types in a generic error.
                    raise dg.DagsterError(f"{self.pipeline_name}: {error}") from None

            return dg.SensorDefinition(
                name=f"{self.pipeline_name}_{role}",
                description=description,
                job=job,
                evaluation_fn=evaluate_tick,
                required_resource_keys=self.resource_keys,
                minimum_interval_seconds=interval_seconds,
                default_status=status_enum.RUNNING if self.is_enabled else status_enum.STOPPED,
            )

        return create_sensor
