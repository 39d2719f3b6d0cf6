"""SimpleDB load scenario: delimited text files of video vote counts, loaded into the fake server."""

import random
from collections.abc import Iterator

from xfer_assets.demo.scenarios import DemoScenario
from xfer_assets.demo.servers.minio import BUCKET, start_minio
from xfer_assets.demo.servers.simpledb import start_simpledb
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.stores.objects import parse_location


def generate_lines(partition: DailyPartition, video_ids: range) -> Iterator[str]:
    rng, start_timestamp = random.Random(partition.key), int(partition.start.timestamp())
    for video_id in video_ids:
        vote_count, posted_timestamp = rng.randint(-50, 5000), start_timestamp + rng.randrange(86_400)
        yield f"{vote_count} v{video_id:010} {posted_timestamp} author{rng.randrange(9000)}\n"


def _seed_data(partitions: list[DailyPartition]) -> None:
    for index, partition in enumerate(partitions):
        video_ids = range(index * 1500, index * 1500 + 2000)  # 500 ids overlap with the previous partition
        path = parse_location(f"s3://{BUCKET}/inbox/videos/{partition}.txt")
        path.write("".join(generate_lines(partition, video_ids)).encode())


SCENARIO = DemoScenario("videos", [start_minio, start_simpledb], _seed_data, is_resource_intensive=True)
