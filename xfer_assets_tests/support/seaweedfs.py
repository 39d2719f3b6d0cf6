"""A real SeaweedFS server, the second S3 implementation, with a bucket named `lake`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pytest

from xfer_assets.demo.servers.aws import ENV, PASSWORD, REGION, USER
from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.minio import BUCKET
from xfer_assets.demo.servers.process import HOST, Server, create_temporary_directory, find_free_port, run_process
from xfer_assets.errors import XferError
from xfer_assets.stores import aws

# The fixture's name as a parameter. The marker makes one xdist worker run all tests that start the server.
SEAWEEDFS = pytest.param("seaweedfs", marks=pytest.mark.xdist_group("seaweedfs"))


@contextmanager
def start_seaweedfs() -> Iterator[Server]:
    """Start the server. Its master initializes for about 15 seconds, which can delay the first upload."""
    port = find_free_port()
    endpoint = f"http://{HOST}:{port}"
    credentials = {"aws_access_key_id": USER, "aws_secret_access_key": PASSWORD}
    client = aws.get_client("s3", {"endpoint_url": endpoint, "region_name": REGION, **credentials})

    def try_write_object() -> bool:
        with suppress(XferError), aws.translate_errors(endpoint):
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket=BUCKET)
            return bool(client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096)))
        return False

    with create_temporary_directory("seaweedfs") as directory:
        command = [install_conda_package("seaweedfs 4.*") / "bin/weed", "server", f"-dir={directory}", f"-ip={HOST}"]
        command += ["-master.peers=none", "-master.telemetry=false", "-master.volumeSizeLimitMB=256"]
        command += ["-volume.max=32", "-volume.minFreeSpace=0", f"-filer.localSocket={directory}/filer.sock"]
        command += ["-s3", f"-s3.port={port}", "-s3.port.iceberg=0", f"-s3.localSocket={directory}/s3.sock"]
        for service_name in ("master", "volume", "filer"):
            command += [f"-{service_name}.port={find_free_port()}", f"-{service_name}.port.grpc={find_free_port()}"]
        command.append(f"-s3.port.grpc={find_free_port()}")
        env = ENV | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # the default allocates 7 volumes per bucket
        with run_process(command, directory, try_write_object, env=env, timeout_seconds=60) as process:
            yield Server(port, process, {**ENV, "AWS_ENDPOINT_URL": endpoint})
