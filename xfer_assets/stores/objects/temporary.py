"""A `StoragePath` in a local temporary directory."""

from pathlib import Path

from xfer_assets.stores.objects.local import LocalPath


class TemporaryPath(LocalPath):
    def write(self, content: bytes) -> None:
        """Write `content` without atomic rename or fsync: the file is deleted when the run ends."""
        Path(self.path).write_bytes(content)
