"""A Google Cloud Storage emulator (gcp-storage-emulator) with a bucket named `lake`."""

import sys
from contextlib import AbstractContextManager

from xfer_assets.demo.servers.minio import BUCKET
from xfer_assets.demo.servers.process import HOST, Server, find_free_port, run_server


def start_gcs_emulator() -> AbstractContextManager[Server]:
    """Start the emulator. With STORAGE_EMULATOR_HOST set, Google's client is anonymous and uses no other host."""
    port = find_free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"]
    command += ["--host", HOST, "--port", str(port), "--default-bucket", BUCKET]
    return run_server("gcs", command, port, {"STORAGE_EMULATOR_HOST": f"http://{HOST}:{port}"})
