"""Detection of pipelines that write the same keys of one target, from a fixed-size key sample per pipeline."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from xfer_assets.engine.key_hashes import Array
from xfer_assets.engine.retry import retry_transient_errors
from xfer_assets.pipelines.load.target import LoadTarget

_HASH_DTYPE = np.dtype("<u8")
_LOOKUP_BATCH_ROWS = 500


def merge_key_samples(samples: Iterable[bytes], max_hash_count: int) -> bytes:
    """Return the `max_hash_count` smallest key hashes of `samples`, which are a uniform sample of the keys."""
    hashes = np.sort(np.frombuffer(b"".join(samples), _HASH_DTYPE))
    return np.append(hashes[:1], hashes[1:][np.diff(hashes) != 0])[:max_hash_count].tobytes()


@dataclass(frozen=True)
class KeyOverlapDetector:
    """`other_samples` is keyed by pipeline name. `newer_pipelines` have already loaded a later partition."""

    own_sample: bytes
    other_samples: dict[str, bytes]
    newer_pipelines: tuple[str, ...]

    def inspect_keys(self, target: LoadTarget, keys: list[bytes], documents: list[bytes]) -> tuple[bytes, set[str]]:
        """Return the sample of `keys`, and the other pipelines that have written any of `keys`."""
        hashes = np.fromiter(map(xxh3_64_intdigest, keys), _HASH_DTYPE, len(keys))
        samples = {
            pipeline_name: np.frombuffer(sample, _HASH_DTYPE) for pipeline_name, sample in self.other_samples.items()
        }
        overlapping_pipelines = {
            pipeline_name for pipeline_name, sample in samples.items() if np.isin(hashes, sample).any()
        }
        # A full sample omits keys. A stored key that this pipeline never wrote may belong to that sample's pipeline.
        unresolved_pipelines = {
            pipeline_name
            for pipeline_name in self.newer_pipelines
            if len(samples[pipeline_name]) >= target.key_sample_size
        }
        if unresolved_pipelines - overlapping_pipelines and self._has_key_of_other_pipeline(target, hashes, documents):
            overlapping_pipelines |= unresolved_pipelines
        return merge_key_samples([hashes.tobytes()], target.key_sample_size), overlapping_pipelines

    def _has_key_of_other_pipeline(self, target: LoadTarget, hashes: Array, documents: list[bytes]) -> bool:
        own_hashes = np.frombuffer(self.own_sample, _HASH_DTYPE)
        is_new_key = ~np.isin(hashes, own_hashes)
        if len(own_hashes) >= target.key_sample_size:
            is_new_key &= hashes < own_hashes[-1]
        new_documents = [documents[index] for index in np.flatnonzero(is_new_key)]
        return any(
            retry_transient_errors(target.has_any_key)(new_documents[start_index : start_index + _LOOKUP_BATCH_ROWS])
            for start_index in range(0, len(new_documents), _LOOKUP_BATCH_ROWS)
        )
