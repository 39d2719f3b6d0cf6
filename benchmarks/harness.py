"""Measurement of a command's wall time, CPU time and peak memory across its process tree."""

import atexit
import os
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import yaml

from xfer_assets.codec import IS_COMPILED
from xfer_assets.demo.servers.install import install_conda_package
from xfer_assets.demo.servers.minio import start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.demo.servers.process import Server, create_temporary_directory, override_environment

XFER_EXECUTABLE = Path(sys.executable).with_name("xfer")
MEASURE_ALL_INTERFACES = ContextVar("MEASURE_ALL_INTERFACES", default=False)
_SAMPLE_INTERVAL_SECONDS = 0.25
_TEMPORARY_DIRECTORIES = ExitStack()
atexit.register(_TEMPORARY_DIRECTORIES.close)


@dataclass(frozen=True)
class BenchmarkOptions:
    scale_factor: float = 1
    case_filters: Sequence[str] = ()
    repeat_count: int = 1

    def is_case_selected(self, case_name: str) -> bool:
        return not self.case_filters or any(substring in case_name for substring in self.case_filters)

    def scale_count(self, default_count: int) -> int:
        return max(1, round(default_count * self.scale_factor))


@dataclass(frozen=True, order=True)
class Measurement:
    elapsed_seconds: float
    cpu_seconds: float
    server_cpu_seconds: float
    peak_memory_megabytes: float
    measurements_by_interface: dict[str, Measurement] = field(default_factory=dict, compare=False)


def require_compiled_codec() -> None:
    if not IS_COMPILED:
        raise SystemExit("The benchmarks need the compiled codec. Run `make codec`, and unset XFER_CODEC.")


def measure_command(
    command: Sequence[object] | str,
    *,
    repeat_count: int = 1,
    setup: Callable[[], object] = lambda: None,
    servers: Sequence[Server] = (),
) -> Measurement:
    """Return the median of `repeat_count` runs of `command` (a shell command if a string). `setup` is not timed."""

    def measure_median(command: Sequence[object] | str) -> Measurement:
        measurements = []
        for _ in range(repeat_count):
            setup()
            measurements.append(_measure_single_run(command, servers))
        return sorted(measurements)[len(measurements) // 2]

    measurements_by_interface = {
        interface_name: measure_median(interface_command)
        for interface_name, interface_command in _build_interface_commands(command).items()
    }
    return replace(measure_median(command), measurements_by_interface=measurements_by_interface)


def run_setup_command(command: Sequence[object] | str) -> None:
    """Run `command` and discard its measurement."""
    _measure_single_run(command, ())


@cache
def get_dagster_home() -> Path:
    """Return a `DAGSTER_HOME` with initialized databases, so that measurements exclude their creation."""
    home_directory = _TEMPORARY_DIRECTORIES.enter_context(create_temporary_directory("home"))
    run_setup_command(f"DAGSTER_HOME={home_directory} {sys.executable} -m dagster instance info")
    return home_directory


def _build_interface_commands(command: Sequence[object] | str) -> dict[str, str]:
    """Return the Dagster CLI and Python API equivalents of `xfer run FILE --day D [--select ASSET]`."""
    match command:
        case [_, "run", pipeline_file, "--day", partition, *select_arguments] if MEASURE_ALL_INTERFACES.get():
            asset_selection = " ".join(map(str, select_arguments[1:]))
            python_command = f"XFER_PIPELINES={pipeline_file} {sys.executable} -m"
            return {
                "  as a Dagster run": f"DAGSTER_HOME={get_dagster_home()} {python_command} dagster asset "
                f"materialize -m benchmarks.interfaces --partition {partition} --select '{asset_selection or '*'}'",
                "  from Python": f"{python_command} benchmarks.interfaces {partition} {asset_selection}",
            }
    return {}


def _measure_single_run(command: Sequence[object] | str, servers: Sequence[Server]) -> Measurement:
    def get_server_cpu_seconds() -> float:
        return sum(sum(psutil.Process(server.process.pid).cpu_times()[:2]) for server in servers)

    arguments = ["bash", "-ec", command] if isinstance(command, str) else [*map(str, command)]
    peak_memory_bytes, cpu_seconds_by_pid, finished_event = 0, {}, threading.Event()

    def sample_usage() -> None:
        nonlocal peak_memory_bytes
        while not finished_event.wait(_SAMPLE_INTERVAL_SECONDS):
            with suppress(psutil.Error):
                process_tree = [root_process := psutil.Process(process.pid), *root_process.children(recursive=True)]
                peak_memory_bytes = max(peak_memory_bytes, sum(map(_get_pss_bytes, process_tree)))
                cpu_seconds_by_pid.update(
                    {tree_process.pid: sum(tree_process.cpu_times()[:2]) for tree_process in process_tree}
                )

    initial_cpu_seconds = _get_children_cpu_seconds()
    initial_server_cpu_seconds = get_server_cpu_seconds()
    start_time = time.perf_counter()
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    sampler_thread = threading.Thread(target=sample_usage, daemon=True)
    sampler_thread.start()
    output = process.communicate()[0]
    elapsed_seconds = time.perf_counter() - start_time
    finished_event.set()
    sampler_thread.join()
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} failed with exit code {process.returncode}:\n{output[-3000:]}")
    # `getrusage` omits workers that outlive their parent; sampling omits the last interval.
    cpu_seconds = max(_get_children_cpu_seconds() - initial_cpu_seconds, sum(cpu_seconds_by_pid.values()))
    return Measurement(
        elapsed_seconds, cpu_seconds, get_server_cpu_seconds() - initial_server_cpu_seconds, peak_memory_bytes / 1e6
    )


def _get_children_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _get_pss_bytes(process: psutil.Process) -> int:
    """Return the proportional set size of `process`, which counts shared pages once, or its USS if unavailable."""
    memory_info = process.memory_full_info()
    return getattr(memory_info, "pss", memory_info.uss)


@contextmanager
def start_mongo_and_s3(*mongod_arguments: str) -> Iterator[list[Server]]:
    """Yield a MongoDB server and an S3 server, in that order, with their connection variables in `os.environ`."""
    with (
        start_mongod(*mongod_arguments) as mongo_server,
        start_minio() as s3_server,
        override_environment(mongo_server, s3_server),
    ):
        yield [mongo_server, s3_server]


def build_mongo_tool_command(tool_name: str) -> str:
    """Return the prefix of a shell command that runs `tool_name`, such as mongoexport, on $MONGO_URI."""
    return f"{install_conda_package('mongo-tools')}/bin/{tool_name} --quiet --uri $MONGO_URI"


def configure_rclone(s3_server: Server) -> Path:
    """Set rclone's `:s3:` remote to `s3_server` through environment variables, and return the executable's path."""
    os.environ["RCLONE_CONFIG"] = os.devnull
    os.environ["RCLONE_S3_ENDPOINT"] = s3_server.env["AWS_ENDPOINT_URL"]
    os.environ |= {"RCLONE_S3_ENV_AUTH": "true", "RCLONE_S3_PROVIDER": "Minio"}
    return install_conda_package("rclone") / "bin/rclone"


def write_pipeline_file(directory: Path, component_type: str, **attributes: Any) -> Path:
    pipeline_file = directory / f"{attributes['name']}.yaml"
    attributes = {"start_date": "2024-01-01", **attributes}
    document = {"type": f"xfer_assets.{component_type}", "attributes": attributes}
    pipeline_file.write_text(yaml.safe_dump(document, sort_keys=False))
    return pipeline_file


def assert_outputs_equal(label: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise SystemExit(f"Output mismatch in {label}: expected {expected}, got {actual}")


def print_measurements(title: str, xfer_measurement: Measurement, **baseline_measurements: Measurement) -> None:
    """Print one line for `xfer_measurement`, and one per interface and baseline with its time relative to xfer's."""
    print(title)
    for label, measurement in {
        "xfer": xfer_measurement,
        **xfer_measurement.measurements_by_interface,
        **baseline_measurements,
    }.items():
        ratio_text = (
            ""
            if measurement is xfer_measurement
            else f"  {measurement.elapsed_seconds / xfer_measurement.elapsed_seconds:5.2f}x"
        )
        print(
            f"  {label.replace('_', ' '):<28}{measurement.elapsed_seconds:8.2f} s  "
            f"cpu {measurement.cpu_seconds:6.1f} s  servers {measurement.server_cpu_seconds:6.1f} s "
            f"{measurement.peak_memory_megabytes:6.0f} MB{ratio_text}",
            flush=True,
        )
