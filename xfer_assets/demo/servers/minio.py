"""Launcher of MinIO, an S3-compatible server, with a bucket named `lake`."""

from collections.abc import Iterator
from contextlib import contextmanager

from xfer_assets.demo.servers.aws import ENV, PASSWORD, REGION, USER
from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.process import HOST, Server, create_temporary_directory, find_free_port, run_process
from xfer_assets.errors import XferError
from xfer_assets.stores import aws

BUCKET = "lake"


@contextmanager
def start_minio() -> Iterator[Server]:
    port = find_free_port()
    endpoint = f"http://{HOST}:{port}"
    env = {**ENV, "AWS_ENDPOINT_URL": endpoint}  # applies to all AWS services, so requests stay on loopback
    credentials = {"aws_access_key_id": USER, "aws_secret_access_key": PASSWORD}
    client = aws.get_client("s3", {"endpoint_url": endpoint, "region_name": REGION, **credentials})

    def try_create_bucket() -> bool:
        try:
            with aws.translate_errors(endpoint):
                return bool(client.create_bucket(Bucket=BUCKET))
        except XferError:
            return False

    server_env = {
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    with create_temporary_directory("minio") as directory:
        command = [install_conda_package("minio-server 2025.*") / "bin/minio", "server", directory / "data"]
        command += ["--address", f"{HOST}:{port}", "--certs-dir", directory / "certs", "--quiet"]
        with run_process(command, directory, try_create_bucket, env=server_env) as process:
            yield Server(port, process, env)
