"""Demo scenarios. Each is a module that defines `SCENARIO`, with a directory of the same name in defs/."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from xfer_assets.demo.servers.process import Server
from xfer_assets.engine.partitions import DailyPartition


@dataclass(frozen=True)
class DemoScenario:
    """A demo pipeline and its servers. `seed_data` writes its input partitions, and may return a hint to print."""

    name: str
    server_factories: Sequence[Callable[[], AbstractContextManager[Server]]]
    seed_data: Callable[[list[DailyPartition]], str | None]
    is_date_partitioned: bool = True
    is_resource_intensive: bool = False
    includes_today: bool = False  # for a pipeline with both dated and undated sources
    change_data: Callable[[], None] | None = None  # runs between two exports of today's partition
    duckdb_query: str | None = None  # a query of the output; {lake} is the directory in XFER_DEMO_LAKE

    @property
    def definitions_path(self) -> Path:
        return Path(__file__).parents[2] / "defs" / self.name / "defs.yaml"

    def get_partitions(self) -> list[DailyPartition]:
        today = DailyPartition.get_today()
        return (today - 3).get_range(today - (not self.includes_today)) if self.is_date_partitioned else [today]
