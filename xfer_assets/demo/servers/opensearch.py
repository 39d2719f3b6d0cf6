"""Launcher of a single-node OpenSearch server without the security plugin."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import urllib3
import yaml

from xfer_assets.demo.servers.install import install_conda_package, prepare_unprivileged_options
from xfer_assets.demo.servers.process import HOST, Server, create_temporary_directory, find_free_port, run_process

# No optimizing JIT compiler, no concurrent garbage collector, and no zeroing of the whole heap at startup.
_SHORT_LIVED_JVM_OPTIONS = " -XX:TieredStopAtLevel=1 -XX:-UseG1GC -XX:+UseSerialGC -XX:-AlwaysPreTouch"


@contextmanager
def start_opensearch(
    heap_megabytes: int = 512, is_short_lived: bool = True, use_java_agent: bool = True
) -> Iterator[Server]:
    """Start OpenSearch. `is_short_lived` selects JVM options that reduce startup time.

    The Java agent checks the file and socket permissions of plugins, and takes a third of the startup time.
    """
    prefix = install_conda_package("opensearch 3.*", unprivileged=True)
    home_directory, port = prefix / "libexec/opensearch", find_free_port()
    (home_directory / "plugins").mkdir(exist_ok=True)  # the package omits this empty directory
    url = f"http://{HOST}:{port}"

    def is_ready() -> bool:
        try:
            health_url = f"{url}/_cluster/health?wait_for_status=yellow"
            return urllib3.request("GET", health_url, retries=False, timeout=35).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    with create_temporary_directory("opensearch") as directory:
        config_directory = shutil.copytree(home_directory / "config", directory / "config")
        settings = {
            "discovery.type": "single-node",
            "network.host": HOST,
            "http.port": port,
            "transport.port": 0,
            "path.data": str(directory / "data"),
            "path.logs": str(directory / "logs"),
            "cluster.routing.allocation.disk.threshold_enabled": False,
        }
        (config_directory / "opensearch.yml").write_text(yaml.safe_dump(settings))
        jvm_options_path = config_directory / "jvm.options"
        # The default -Xlog options write into the installation directory.
        jvm_options = re.sub(r".*-Xlog.*\n", "", jvm_options_path.read_text())
        if not use_java_agent:  # the server still needs the agent's policy classes
            [bootstrap_jar] = home_directory.glob("agent/*-bootstrap-*.jar")
            jvm_options = re.sub(r"-javaagent:.*", f"-Xbootclasspath/a:agent/{bootstrap_jar.name}", jvm_options)
        jvm_options_path.write_text(jvm_options)
        heap_options = f"-Xms{heap_megabytes}m -Xmx{heap_megabytes}m"
        env = {
            "OPENSEARCH_PATH_CONF": str(config_directory),
            "OPENSEARCH_JAVA_HOME": str(prefix / "lib/jvm"),
            "OPENSEARCH_JAVA_OPTS": heap_options + _SHORT_LIVED_JVM_OPTIONS * is_short_lived,
            "OPENSEARCH_TMPDIR": str(directory),
        }
        command = [home_directory / "bin/opensearch"]
        with run_process(command, directory, is_ready, env=env, **prepare_unprivileged_options(directory)) as process:
            yield Server(port, process, {"OPENSEARCH_URL": url})
