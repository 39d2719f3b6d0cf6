"""Session-scoped server fixtures. Each test gets its own database and key prefix."""

import gc
import os
import secrets
import time
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
import yaml
from botocore.config import Config
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from xfer_assets.cli import xfer
from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.minio import BUCKET, start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.opensearch import start_opensearch
from xfer_assets.demo.servers.process import override_environment
from xfer_assets.demo.servers.simpledb import configure_faults, start_simpledb
from xfer_assets.engine import pool
from xfer_assets.stores.mongo import connection, reader
from xfer_assets_tests.support.aws_models import cache_service_models
from xfer_assets_tests.support.clusters import start_replica_set
from xfer_assets_tests.support.gcs import start_gcs_emulator
from xfer_assets_tests.support.instances import cache_migration_scripts, reuse_temporary_instances
from xfer_assets_tests.support.seaweedfs import start_seaweedfs

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],  # it measures wall time, which CPU load inflates
)
settings.load_profile("seeded")
cache_migration_scripts()
cache_service_models()
gc.set_threshold(100_000)  # at the default of 2,000, garbage collection takes a fifth of a Dagster run

MAX_SESSION_SECONDS = 600
# Tests that use one of these fixtures share an xdist group, so only one worker starts the server.
XDIST_GROUP_BY_FIXTURE = {
    "opensearch_server": "opensearch",
    "dynamodb_server": "opensearch",
    "postgres_server": "opensearch",
    "replica_set_server": "faults",
    "seaweedfs_server": "seaweedfs",
}
# Scheduled first, in this order, so that no worker starts a long job at the end of the run.
SLOWEST_GROUPS = [
    "faults",
    "opensearch",
    "test_deploy.py",
    "test_incremental.py",
    "test_long_reads.py",
    "seaweedfs",
    "test_project.py",
    "test_demo.py",
    "test_distributed.py",
]


def get_schedule_index(item):
    group = item.get_closest_marker("xdist_group").args[0]
    return SLOWEST_GROUPS.index(group) if group in SLOWEST_GROUPS else len(SLOWEST_GROUPS)


@pytest.hookimpl(tryfirst=True)  # xdist reads the markers in its own implementation of this hook
def pytest_collection_modifyitems(config, items):
    """Group and order the tests for `--dist loadgroup --no-loadscope-reorder`.

    The default group is the file name, so that each module-scoped fixture is set up once.
    """
    if not hasattr(config, "workerinput"):
        return
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            groups = (
                group for fixture_name, group in XDIST_GROUP_BY_FIXTURE.items() if fixture_name in item.fixturenames
            )
            item.add_marker(pytest.mark.xdist_group(next(groups, item.path.name)))
    items.sort(key=get_schedule_index)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Let tests reuse idle worker processes, which the pool replaces whenever the environment changes."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.hookimpl(tryfirst=True)
def pytest_configure():
    """Wait until midnight UTC if the session could cross it: test modules compute today's partition on import."""
    if (remaining_seconds := -time.time() % 86_400) < MAX_SESSION_SECONDS:
        print(f"Waiting {remaining_seconds:.0f} s for midnight UTC", flush=True)
        time.sleep(remaining_seconds)


def pytest_sessionfinish():
    gc.freeze()  # otherwise pytest's final garbage collections traverse every object of the session


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment():
    """Prevent tests from connecting to services configured in the developer's environment."""
    with override_environment():
        for variable_name in ("MONGO_URI", "SMTP_URL", "OPENSEARCH_URL", "DAGSTER_HOME"):
            os.environ.pop(variable_name, None)
        python_path = [str(Path(__file__).parent / "support/child_startup"), os.environ.get("PYTHONPATH")]
        os.environ |= {
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "AWS_EC2_METADATA_DISABLED": "true",
            "DAGSTER_DISABLE_TELEMETRY": "true",
            "PYTHON_DOTENV_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
            "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1",
        }
        yield


@pytest.fixture(scope="session", autouse=True)
def _reuse_temporary_instances(tmp_path_factory):
    with reuse_temporary_instances(tmp_path_factory.mktemp("instances")):
        yield


@pytest.fixture
def use_server(monkeypatch):
    """Return a function that sets a server's environment variables for one test."""

    def set_server_environment(server):
        for variable_name, value in server.env.items():
            monkeypatch.setenv(variable_name, value)
        return server

    return set_server_environment


@pytest.fixture(scope="session")
def mongo_server():
    with start_mongod("--setParameter", "enableTestCommands=1") as server:
        yield server


@pytest.fixture(scope="session")
def replica_set_server():
    with start_replica_set() as server:
        yield server


@pytest.fixture(scope="session")
def opensearch_server():
    with start_opensearch(use_java_agent=False) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with start_minio() as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs_server():
    with start_seaweedfs() as server:
        yield server


@pytest.fixture
def seaweedfs(seaweedfs_server, use_server):
    """The URL of an empty prefix on SeaweedFS."""
    use_server(seaweedfs_server)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture
def db(mongo_server, use_server):
    """An empty database."""
    use_server(mongo_server)
    database = connection.get_client("MONGO_URI")[f"test_{secrets.token_hex(4)}"]
    yield database
    database.client.drop_database(database)


@pytest.fixture
def s3(s3_server, use_server):
    """The URL of an empty prefix."""
    use_server(s3_server)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def sdb_server():
    with start_simpledb() as server:
        yield server


@pytest.fixture
def sdb(sdb_server, use_server):
    """A boto3 client with two extra attributes: `domain`, an unused domain name, and `configure_faults`."""
    use_server(sdb_server)
    client = boto3.Session().client("sdb", config=Config(retries={"total_max_attempts": 1}))
    client.domain = f"test_{secrets.token_hex(4)}"
    client.configure_faults = lambda **faults: configure_faults(sdb_server, **faults)
    client.configure_faults()
    return client


@pytest.fixture(scope="session")
def gcs_server():
    with start_gcs_emulator() as server:
        yield server


@pytest.fixture
def gs(gcs_server, use_server):
    """An empty prefix in the GCS emulator: its `url`, and `put`, which uploads a {path: content} mapping."""
    use_server(gcs_server)
    from google.cloud.storage import Client

    bucket, prefix = Client.create_anonymous_client().bucket(BUCKET), secrets.token_hex(4)

    def upload_files(files):
        for path, content in files.items():
            bucket.blob(f"{prefix}/{path}").upload_from_string(content)

    return SimpleNamespace(url=f"gs://{BUCKET}/{prefix}", put=upload_files)


@pytest.fixture(params=["directory", "s3"])
def destination(request, tmp_path):
    """An empty output location: a local directory or an S3 prefix."""
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path / "out")


@pytest.fixture(scope="session")
def corpus_directory():
    if not os.environ.get("XFER_CORPUS"):
        pytest.skip("XFER_CORPUS is not set")
    return Path(os.environ["XFER_CORPUS"])


@pytest.fixture(scope="session")
def mongo_tools_directory():
    """The directory that contains mongoexport, mongoimport and mongorestore."""
    return install_conda_package("mongo-tools") / "bin"


@pytest.fixture
def force_worker_pool(monkeypatch):
    """Lower the size thresholds so that small inputs are sharded across worker processes."""
    monkeypatch.setattr(pool, "MIN_POOL_BYTES", 1)
    monkeypatch.setattr(reader, "SHARD_BYTES", 2000)


@pytest.fixture
def run_xfer():
    """Return a function that invokes the CLI in-process. An unhandled exception fails the test."""
    return lambda *arguments: CliRunner().invoke(xfer, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def write_pipeline_file(tmp_path):
    """Return a function that writes (type, attributes) pairs to a YAML file and returns its path."""

    def write_pipelines(*pipelines):
        documents = [
            {"type": f"xfer_assets.{component_type}", "attributes": {"start_date": "2024-01-01", **attributes}}
            for component_type, attributes in pipelines
        ]
        path = tmp_path / "pipelines.yaml"
        path.write_text(yaml.safe_dump_all(documents, sort_keys=False))
        return path

    return write_pipelines
