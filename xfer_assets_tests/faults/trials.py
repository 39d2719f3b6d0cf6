"""Fault trials: replace the stored version under a fault, verify the state, rerun, and verify it again."""

import hashlib
import json
import os
import secrets
import signal
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import yaml
from botocore.exceptions import ClientError

from xfer_assets.demo.servers.minio import BUCKET
from xfer_assets_tests.faults.runs import RunProcess

_RUN_TIMEOUT_SECONDS = 150
_RECOVERY_TIMEOUT_SECONDS = 25  # shorter than the lease timeout


@dataclass(frozen=True)
class TrialResult:
    """`data_state` is "new", "old" or "mixed" (only some assets, or some rows written in place, are new)."""

    is_fault_triggered: bool
    data_state: str
    error_messages: list[str]
    leaked_resources: list[str]  # the next run must release them


class PipelineUnderTest:
    """A pipeline with one stored version. It writes files to `output_directory`, or to S3 if that is None."""

    def __init__(self, environment, case_class, output_directory=None, mongo_uri=None):
        for server_name in case_class.server_names:
            if not (mongo_uri and server_name == "mongo"):
                environment.start_server(server_name)
        self.environment, self.output_directory, self.mongo_uri = environment, output_directory, mongo_uri
        self.case = case_class(environment, f"t{secrets.token_hex(4)}", mongo_uri)
        self.directory = environment.directory / self.case.name
        self.temporary_directory = self.directory / "tmp"
        self.temporary_directory.mkdir(parents=True)
        self._runs, self.baseline_request_counts, self.source_version = [], None, 1
        self._undeletable_uploads = set()
        self._run_without_faults()

    def start_run(self, max_file_bytes=None):
        case, pipeline_file = self.case, self.directory / f"{secrets.token_hex(4)}.yaml"
        settings = case.build_settings(self.source_version, str(self.output_directory or f"s3://{BUCKET}/out"))
        settings |= {"name": case.name, "start_date": "2024-01-01", "speed": {"workers": 2}}
        component_type = f"xfer_assets.{case.component_name or type(case).__name__}"
        pipeline_file.write_text(yaml.safe_dump({"type": component_type, "attributes": settings}, sort_keys=False))
        env = {**os.environ, **self.environment.proxy_env, "TMPDIR": str(self.temporary_directory)}
        env.pop("DAGSTER_HOME", None)
        if self.mongo_uri:
            env["MONGO_URI"] = self.mongo_uri
        arguments = case.prepare_command(str(pipeline_file))
        self._runs.append(run := RunProcess(arguments, env, pipeline_file.with_suffix(".log"), max_file_bytes))
        return run

    def wait_for_run(self, run, timeout_seconds=_RUN_TIMEOUT_SECONDS):
        assert run.wait_for_exit(timeout_seconds) is not None, f"The run timed out after {timeout_seconds} s"
        assert not run.find_orphaned_worker_pids(), "Workers are still running after the run exited"
        return run

    def run_trial(self, fault, rng, fault_position):
        """Call `fault` and verify the state before and after a rerun. Raise AssertionError on a violation."""
        self.source_version = 3 - self.source_version
        try:
            is_fault_triggered = fault(self, rng, fault_position)
            runs = list(map(self.wait_for_run, self._runs))
            self.environment.set_request_hook()
            if len(runs) > 1:
                self._record_undeletable_uploads()
            error_messages = [line for run in runs for line in _extract_error_messages(run)]
            data_state = self._verify_data_state()
            assert data_state == "new" or all(run.exit_code for run in runs), f"A run succeeded with {data_state=}"
            trial_result = TrialResult(is_fault_triggered, data_state, error_messages, self._find_leaked_resources())
            self._run_without_faults()
            return trial_result
        finally:
            for run in self._runs:
                if run.exit_code is None or run.list_worker_pids():
                    run.signal_all_processes(signal.SIGKILL)
            self._runs = []

    def _run_without_faults(self):
        self.environment.set_request_hook()
        run = self.wait_for_run(
            self.start_run(), _RECOVERY_TIMEOUT_SECONDS if self.baseline_request_counts else _RUN_TIMEOUT_SECONDS
        )
        self.baseline_request_counts, self._runs = self.environment.request_counts.copy(), []
        assert run.exit_code == 0, f"A fault-free run failed:\n{run.output}"
        assert self._verify_data_state() == "new", "A fault-free run did not write the new version"
        assert not (leaks := self._find_leaked_resources()), f"A fault-free run leaked {leaks}"

    def _verify_data_state(self):
        new_rows = self.case.rows_by_version[self.source_version]
        old_rows = self.case.rows_by_version[3 - self.source_version]
        states = set()
        files = {}
        for (asset_name, directory_name), contents_by_name in self._read_output_files().items():
            if directory_name == f"dt={self.case.partition_key}":
                files[asset_name] = _get_verified_data(asset_name, contents_by_name)
            elif any(file_name[0] != "_" for file_name in contents_by_name):
                # After an interrupted deletion, a partition may have a manifest and no data file.
                _get_verified_data(asset_name, contents_by_name)
        for output_name, rows in self.case.read_outputs(files).items():
            states.add(state := "new" if rows == new_rows else "old" if rows == old_rows else "mixed")
            if state == "mixed":
                assert output_name in self.case.in_place_outputs, f"{output_name} matches neither version"
                invalid_ids = [
                    row_id
                    for row_id in {*rows, *old_rows, *new_rows}
                    if rows.get(row_id) not in (old_rows.get(row_id), new_rows.get(row_id))
                ]
                assert not invalid_ids, f"{output_name} has rows of neither version: {invalid_ids[:5]}"
        return states.pop() if len(states) == 1 else "mixed"

    def _list_output_paths(self):
        """Return the paths of all files except the versions of a Parquet schema, which are in no partition."""
        if self.output_directory:
            paths = [str(path) for path in (self.output_directory / self.case.name).rglob("*") if path.is_file()]
        else:
            s3_client = self.environment.get_aws_client("s3")
            response = s3_client.list_objects_v2(Bucket=BUCKET, Prefix=f"out/{self.case.name}/")
            paths = [entry["Key"] for entry in response.get("Contents", ())]
        return [path for path in paths if "/_schema-" not in path]

    def _read_output_files(self):
        """Return the file contents by (asset name, partition directory name) and file name."""
        files_by_partition = defaultdict(dict)
        for path in self._list_output_paths():
            asset_name, directory_name, file_name = path.split("/")[-3:]
            if self.output_directory:
                files_by_partition[asset_name, directory_name][file_name] = Path(path).read_bytes()
            else:
                response = self.environment.get_aws_client("s3").get_object(Bucket=BUCKET, Key=path)
                files_by_partition[asset_name, directory_name][file_name] = response["Body"].read()
        return files_by_partition

    def _list_uploads(self):
        """Return the (key, upload id) of the multipart uploads. MinIO lists them only by their exact key."""
        if self.output_directory:
            return set()
        s3_client = self.environment.get_aws_client("s3")
        return {
            (key, upload["UploadId"])
            for key in self._list_output_paths()
            if not os.path.basename(key).startswith("_")
            for upload in s3_client.list_multipart_uploads(Bucket=BUCKET, Prefix=key).get("Uploads", ())
        }

    def _record_undeletable_uploads(self):
        """MinIO still lists an upload that one run aborted while another was sending a part. No request deletes it."""
        for key, upload_id in self._list_uploads():
            try:
                self.environment.get_aws_client("s3").list_parts(Bucket=BUCKET, Key=key, UploadId=upload_id)
            except ClientError as error:
                assert error.response["Error"]["Code"] == "NoSuchUpload"
                self._undeletable_uploads.add((key, upload_id))

    def _find_leaked_resources(self):
        leaks = self.case.find_leaked_resources() + [
            f"{path.name} in TMPDIR" for path in self.temporary_directory.iterdir()
        ]
        leaks += [f"an upload of {key}" for key, _ in self._list_uploads() - self._undeletable_uploads]
        file_names_by_directory = defaultdict(list)
        for directory, file_name in map(os.path.split, self._list_output_paths()):
            file_names_by_directory[directory] += [file_name] * (file_name != "_mail.json")
        expected_directory_names = {f"dt={key}" for key in (self.case.partition_key, *self.case.earlier_partition_keys)}
        return leaks + [
            f"{sorted(file_names)} in {directory}"
            for directory, file_names in file_names_by_directory.items()
            if len(file_names) != 2 or os.path.basename(directory) not in expected_directory_names
        ]


def _get_verified_data(asset_name, files):
    """Return the content of the only data file in `files`, and assert that a manifest has its checksum."""
    data_contents = [content for file_name, content in files.items() if file_name[0] != "_"]
    assert len(data_contents) == 1, f"{asset_name} must have exactly one data file: {sorted(files)}"
    checksums = [
        json.loads(content)["sha256"] for file_name, content in files.items() if file_name.startswith("_manifest")
    ]
    assert hashlib.sha256(data_contents[0]).hexdigest() in checksums, (
        f"No manifest of {asset_name} matches the data checksum"
    )
    return data_contents[0]


def _extract_error_messages(run):
    """Return the error lines of `run`. Assert that a failed run printed exactly one, and no traceback."""
    output = run.output
    error_messages = [line for line in output.splitlines() if line.startswith("Error: ")]
    has_no_traceback = "Traceback" not in output and "Stack Trace" not in output
    expected_error_count = {0: 0, 1: 1, -signal.SIGKILL: len(error_messages)}.get(run.exit_code)
    assert has_no_traceback and len(error_messages) == expected_error_count, (
        f"Exit code {run.exit_code}, after:\n{output}"
    )
    return error_messages
