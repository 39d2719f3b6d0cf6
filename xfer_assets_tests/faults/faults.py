"""Fault injectors. Each starts a run, injects a fault, and returns whether the fault was triggered.

`fault_position` (0 to 1) is a fraction of the run's requests, as counted by the proxies. It therefore falls
after process startup, and at the same request regardless of CPU load.
"""

import os
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count

import pymongo

_PAGE_BYTES = 4096
_DISCONNECT_FAULTS = ["drop request", "drop response", "truncate response"]


@contextmanager
def _start_paused_run(pipeline, fault_position):
    """Start a run, and block its request at `fault_position` until the context exits."""
    pause_index, request_indexes = int(fault_position * pipeline.baseline_request_counts.total()), count()
    paused_event, resume_event = threading.Event(), threading.Event()

    def pause_request(server_name):
        if next(request_indexes) == pause_index:
            paused_event.set()
            resume_event.wait()

    pipeline.environment.set_request_hook(pause_request)
    try:
        run = pipeline.start_run()
        _wait_until(lambda: paused_event.wait(0.01), run)
        yield run
    finally:
        resume_event.set()


def _wait_until(condition, run):
    """Return the first truthy result of `condition`, or None if `run` exits first."""
    deadline = time.monotonic() + 150
    while run.exit_code is None:
        assert time.monotonic() < deadline, "The run timed out after 150 s"
        if condition_result := condition():
            return condition_result
        time.sleep(0.002)
    return None


def kill_run(pipeline, rng, fault_position):
    """Kill the run while a request is in flight, or up to 30 ms later."""
    with _start_paused_run(pipeline, fault_position) as run:
        if (is_in_flight := rng.random() < 0.5) and run.exit_code is None:
            _kill_process(run.pid)
    if not is_in_flight and run.wait_for_exit(rng.uniform(0, 0.03)) is None:
        _kill_process(run.pid)
    return pipeline.wait_for_run(run).exit_code == -signal.SIGKILL


def kill_worker(pipeline, rng, fault_position):
    """Kill one of the first workers observed processing a shard after `fault_position`."""
    with _start_paused_run(pipeline, fault_position) as run:
        worker_pids = run.list_busy_worker_pids()
    if worker_pids := worker_pids or _wait_until(run.list_busy_worker_pids, run):
        _kill_process(rng.choice(worker_pids))
    return "(exit code -9)" in pipeline.wait_for_run(run).output


def _kill_process(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def start_concurrent_run(pipeline, rng, fault_position):
    """Suspend one run until a second run has sent some requests, then let both run concurrently."""
    with _start_paused_run(pipeline, fault_position) as first_run:
        if first_run.exit_code is not None:
            return False
        first_run.signal_all_processes(signal.SIGSTOP)
    try:
        extra_request_count = rng.randint(5, min(40, pipeline.baseline_request_counts.total()))
        target_request_count = pipeline.environment.request_counts.total() + extra_request_count
        _wait_until(lambda: pipeline.environment.request_counts.total() >= target_request_count, pipeline.start_run())
        return first_run.exit_code is None
    finally:
        first_run.signal_all_processes(signal.SIGCONT)


def inject_network_faults(pipeline, rng, fault_position):
    """Inject every disconnect fault, and for HTTP a 500 and a 503, on each server of `pipeline`."""
    pending_faults, request_indexes = {}, {server_name: count() for server_name in pipeline.case.server_names}
    for server_name in request_indexes:
        faults = _DISCONNECT_FAULTS + ["500", "503"] * (server_name != "mongo")
        index_range = range(max(len(faults), pipeline.baseline_request_counts[server_name] - 3))
        fault_indexes = rng.sample(index_range, len(faults))
        pending_faults |= {(server_name, index): fault for index, fault in zip(fault_indexes, faults, strict=True)}
    pipeline.environment.set_request_hook(
        lambda server_name: pending_faults.pop((server_name, next(request_indexes[server_name])), None)
    )
    pipeline.wait_for_run(pipeline.start_run())
    return not pending_faults


def step_down_primary(pipeline, rng, fault_position):
    """Block the run's commands from `fault_position` on, and step down the primary while one is blocked."""
    client = pipeline.environment.get_mongo_client(pipeline.mongo_uri)
    term = client.admin.command("replSetGetStatus")["term"]
    failpoint_data = {
        "failCommands": ["aggregate", "getMore", "insert", "update", "renameCollection"],
        "appName": "xfer-assets",
        "blockConnection": True,
        "blockTimeMS": 500,
    }
    with pymongo.MongoClient(*client.primary, directConnection=True) as primary:
        run_command = primary.admin.command
        mode = {"skip": int(fault_position * 10)}
        initial_hit_count = run_command("configureFailPoint", "failCommand", mode=mode, data=failpoint_data)["count"]

        def is_command_blocked():
            with suppress(pymongo.errors.ExecutionTimeout):
                return run_command("waitForFailPoint", "failCommand", timesEntered=initial_hit_count + 1, maxTimeMS=200)

        try:
            run = pipeline.start_run()
            if not _wait_until(is_command_blocked, run):
                return False
            run_command("replSetStepDown", 10, secondaryCatchUpPeriodSecs=10)
            was_running = run.exit_code is None
        finally:
            run_command("configureFailPoint", "failCommand", mode="off")
    pipeline.wait_for_run(run)
    return was_running and client.admin.command("replSetGetStatus")["term"] > term


@contextmanager
def mount_small_tmpfs(directory):
    """Mount a tmpfs on `directory`, if the user has permission."""
    command = ["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", directory]
    is_mounted = subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield directory
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", directory], check=True)


def exhaust_destination_space(pipeline, rng, fault_position):
    return _run_with_free_space(pipeline, pipeline.output_directory, int(fault_position * 4) * _PAGE_BYTES)


def exhaust_tmpdir_space(pipeline, rng, fault_position):
    """Fill TMPDIR except for at least one page: with 0 bytes free, `tempfile` would select another directory."""
    with mount_small_tmpfs(pipeline.temporary_directory):
        is_triggered = _run_with_free_space(
            pipeline, pipeline.temporary_directory, (1 + int(fault_position * 8)) * _PAGE_BYTES
        )
        for leaked_path in pipeline.temporary_directory.iterdir():  # unmounting would hide the leak
            raise AssertionError(f"The run leaked {leaked_path.name} in a full TMPDIR")
    return is_triggered


def _run_with_free_space(pipeline, directory, free_bytes):
    """Run with `free_bytes` available in `directory`. If it is not a mount point, limit the file size instead."""
    filler_path, filesystem_status = directory / "filler", os.statvfs(directory)
    if is_mounted := directory.is_mount():
        with filler_path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, filesystem_status.f_bavail * filesystem_status.f_frsize - free_bytes)
    try:
        run = pipeline.wait_for_run(pipeline.start_run(None if is_mounted else max(free_bytes, _PAGE_BYTES)))
    finally:
        filler_path.unlink(missing_ok=True)
    return any(message in run.output for message in ("No space left", "Insufficient disk space", "File too large"))


def inject_fault(pipeline, fault, rng):
    """Return the first trial that triggers `fault`. Other trials are verified too, then retried earlier in the run."""
    fault_position = rng.random()
    for _ in range(8):
        if (trial_result := pipeline.run_trial(fault, rng, fault_position)).is_fault_triggered:
            return trial_result
        fault_position *= rng.uniform(0.3, 0.8)
    raise AssertionError(f"{fault.__name__} was not triggered in 8 trials")
