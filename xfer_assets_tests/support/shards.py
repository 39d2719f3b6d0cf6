"""Shards for tests. A worker process imports the module of each shard, so this module must not import Dagster."""

import os
from dataclasses import dataclass

import bson

from xfer_assets.engine.shards import Batch


@dataclass
class IdRangeShard:
    ids: range
    on_exhausted: object = None

    def iter_batches(self):
        yield Batch(b"".join(bson.encode({"_id": index}) for index in self.ids), len(self.ids))
        if self.on_exhausted:
            self.on_exhausted()


@dataclass
class RandomShard:
    size_megabytes: int = 26

    def iter_batches(self):
        for _ in range(self.size_megabytes):
            yield Batch(bson.encode({"payload": os.urandom(500_000).hex()}), 1)
