"""Load scenario: daily CSV files of members, each with three invalid rows."""

import random

from xfer_assets.demo.scenarios import DemoScenario
from xfer_assets.demo.servers.minio import BUCKET, start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.objects import parse_location

_MEMBER_NAMES = ["Ada", "Bo", "Chidi", "Inés", "Nan", "Wei"]
_HOBBIES = ["chess", "choir", "cycling", "pottery", "rowing"]


def _generate_row(member_id: int, partition: DailyPartition, rng: random.Random) -> list[str]:
    return [
        f"{member_id:024x}",
        rng.choice(_MEMBER_NAMES),
        f"{rng.randrange(20_000):05}",
        str(rng.randrange(200)),
        " ".join(rng.sample(_HOBBIES, rng.randrange(3))),
        f"{partition - rng.randrange(900)} {rng.randrange(24):02}:{rng.randrange(60):02}:00",
    ]


def _seed_data(partitions: list[DailyPartition]) -> None:
    rng = random.Random(1)
    for partition in partitions:
        rows = [_generate_row(member_id, partition, rng) for member_id in rng.sample(range(1, 5000), 2000)]
        rows[17][3], rows[400][5], rows[1234][0] = "many", "2026-02-30 10:00:00", ""
        lines = ["_id,name,zip,visits,hobby,joined", *map(",".join, rows), ""]
        parse_location(f"s3://{BUCKET}/inbox/members/{partition}/members.csv").write("\n".join(lines).encode())


SCENARIO = DemoScenario("members", [start_mongod, start_minio], _seed_data)
