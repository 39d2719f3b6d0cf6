"""Each pipeline under each fault. `PipelineUnderTest.run_trial` verifies the invariants of every trial."""

import random
import re
import signal
import sys
import threading
from contextlib import nullcontext
from functools import cache

import pytest

from xfer_assets_tests.faults import faults
from xfer_assets_tests.faults.cases import PIPELINE_CASES
from xfer_assets_tests.faults.environment import FaultEnvironment
from xfer_assets_tests.faults.multi_partition_cases import Retention
from xfer_assets_tests.faults.trials import PipelineUnderTest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Requires /proc and tmpfs")

# The errors of a run whose output or input was replaced by a concurrent run.
CONFLICT_ERROR_PATTERN = re.compile(
    "A concurrent run is writing|was replaced while it was being read|was edited or replaced"
)


def parametrize_cases(predicate=lambda case_class: True):
    return pytest.mark.parametrize("case_class", list(map(build_case_parameter, filter(predicate, PIPELINE_CASES))))


def build_case_parameter(case_class):
    """Assign an xdist group, so that few workers start the servers and the fork server."""
    group = "opensearch" if "opensearch" in case_class.server_names else "faults"
    return pytest.param(case_class, marks=pytest.mark.xdist_group(group))


@pytest.fixture(scope="module")
def fault_environment(request):
    with FaultEnvironment(
        opensearch=lambda: nullcontext(request.getfixturevalue("opensearch_server"))
    ) as fault_environment:
        yield fault_environment


@pytest.fixture(scope="module")
def get_pipeline(fault_environment):
    """Cache the pipelines: a successful trial ends in a clean state, which the next test can reuse."""
    return cache(lambda case_class: PipelineUnderTest(fault_environment, case_class))


@pytest.fixture
def inject_fault(request, case_class, get_pipeline):
    def run_trials(fault, pipeline=None):
        try:
            return faults.inject_fault(pipeline or get_pipeline(case_class), fault, random.Random(request.node.name))
        except AssertionError:
            get_pipeline.cache_clear()
            raise

    return run_trials


@parametrize_cases()
def test_killed_run_preserves_data_and_rerun_releases_resources(inject_fault):
    assert inject_fault(faults.kill_run).error_messages == []


@parametrize_cases()
def test_killed_worker_fails_run_with_one_error(inject_fault):
    (error_message,) = inject_fault(faults.kill_worker).error_messages
    assert "A worker process ended unexpectedly" in error_message


@parametrize_cases()
def test_disconnects_and_5xx_responses_are_retried(inject_fault):
    trial_result = inject_fault(faults.inject_network_faults)
    assert (trial_result.error_messages, trial_result.data_state) == ([], "new")


@parametrize_cases()
def test_concurrent_runs_of_one_partition_keep_data_consistent(inject_fault):
    trial_result = inject_fault(faults.start_concurrent_run)
    assert [message for message in trial_result.error_messages if not CONFLICT_ERROR_PATTERN.search(message)] == []
    assert trial_result.error_messages or trial_result.data_state == "new"


@pytest.mark.parametrize(
    "case_class", [case_class for case_class in PIPELINE_CASES if "mongo" in case_class.server_names]
)
def test_run_succeeds_after_primary_step_down(inject_fault, fault_environment, case_class, replica_set_server):
    pipeline = PipelineUnderTest(fault_environment, case_class, mongo_uri=replica_set_server.env["MONGO_URI"])
    trial_result = inject_fault(faults.step_down_primary, pipeline)
    assert (trial_result.error_messages, trial_result.data_state) == ([], "new")


@parametrize_cases()
def test_full_tmpdir_error_mentions_tmpdir(inject_fault):
    (error_message,) = inject_fault(faults.exhaust_tmpdir_space).error_messages
    assert "TMPDIR" in error_message


@parametrize_cases(lambda case_class: case_class.supports_local_output)
def test_full_destination_error_mentions_free_space(inject_fault, fault_environment, case_class, tmp_path):
    with faults.mount_small_tmpfs(tmp_path):
        (error_message,) = inject_fault(
            faults.exhaust_destination_space, PipelineUnderTest(fault_environment, case_class, tmp_path)
        ).error_messages
        if not tmp_path.is_mount():  # RLIMIT_FSIZE was used, which also limits temporary files
            pytest.skip("Cannot mount tmpfs: atomicity was checked, but not the ENOSPC message")
        assert "No space left on device" in error_message and "free space" in error_message


@pytest.mark.xdist_group("faults")
def test_interrupted_retention_is_completed_by_rerun(get_pipeline, fault_environment):
    pipeline = get_pipeline(Retention)

    def kill_run_after_first_deletion(pipeline, rng, fault_position):
        """Kill the run at its first request after some expired collection has been dropped."""
        run, lock = pipeline.start_run(), threading.Lock()

        def kill_run_if_collection_dropped(server_name):
            with lock:
                if server_name == "mongo" and len(pipeline.case.list_expired_collections()) < 10:
                    run.signal_all_processes(signal.SIGKILL)

        fault_environment.set_request_hook(kill_run_if_collection_dropped)
        return pipeline.wait_for_run(run).exit_code == -signal.SIGKILL

    trial_result = pipeline.run_trial(kill_run_after_first_deletion, None, None)
    assert (trial_result.is_fault_triggered, trial_result.data_state) == (True, "new")
    assert any("_202402" in resource for resource in trial_result.leaked_resources)
