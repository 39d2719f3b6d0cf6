import subprocess
import sys
from pathlib import Path

import pytest

from xfer_assets_tests.fuzz import __main__ as fuzzer
from xfer_assets_tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("parser_name", TARGETS)
def test_fuzzed_parser_returns_or_raises_only_xfer_error(parser_name):
    command = [sys.executable, "-m", "xfer_assets_tests.fuzz", parser_name, "--seconds", "1", "--seed", "1"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], timeout=120)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    ("parse_input", "expected_error"),
    [
        (lambda input_data, rng: {}[input_data], "KeyError"),
        (lambda input_data, rng: all(True for _ in range(10**10)), "CpuTimeoutError"),
    ],
)
def test_fuzzer_fails_on_unexpected_error_or_cpu_timeout(monkeypatch, tmp_path, capsys, parse_input, expected_error):
    monkeypatch.setitem(TARGETS, "faulty", (parse_input, [b"a"]))
    monkeypatch.setattr(fuzzer, "MAX_INPUT_CPU_SECONDS", 0.05)
    monkeypatch.setattr(fuzzer.tempfile, "tempdir", str(tmp_path))
    assert fuzzer.run_fuzzer("faulty", 1, 0) == 1
    assert expected_error in capsys.readouterr().err
