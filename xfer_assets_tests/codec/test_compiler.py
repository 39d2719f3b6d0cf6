"""Selection of the compiled or the interpreted codec."""

import os
import shutil
import subprocess
import sys

import pytest

from xfer_assets import codec
from xfer_assets_tests.support.docs import REPOSITORY_ROOT

PRINT_MODE_SCRIPT = """
import types
from xfer_assets.codec import IS_COMPILED, bson
print(IS_COMPILED, isinstance(bson.split_documents, types.BuiltinFunctionType))
"""


def run_python(working_directory, *arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(working_directory), **environment}
    return subprocess.run(
        [sys.executable, *arguments], cwd=working_directory, env=environment, capture_output=True, text=True
    )


@pytest.mark.skipif(not codec.IS_COMPILED, reason="requires `make codec`")
def test_binaries_are_shared_by_equal_sources_and_unused_after_an_edit(tmp_path):
    shutil.copytree(REPOSITORY_ROOT / "xfer_assets", tmp_path / "xfer_assets")
    assert run_python(tmp_path, "-c", PRINT_MODE_SCRIPT).stdout == "True True\n"
    assert run_python(tmp_path, "-c", PRINT_MODE_SCRIPT, XFER_CODEC="interpreted").stdout == "False False\n"
    with (tmp_path / "xfer_assets/codec/text_writers.py").open("a") as source_file:
        source_file.write("EDITED = True\n")
    assert run_python(tmp_path, "-c", PRINT_MODE_SCRIPT).stdout == "False False\n"


def test_missing_c_compiler_prints_a_warning_and_writes_no_binaries(tmp_path):
    process = run_python(REPOSITORY_ROOT, "-m", "xfer_assets.codec.compiler", tmp_path, CC="missing-compiler")
    assert process.returncode == 0
    assert "missing-compiler" in process.stderr and "runs interpreted" in process.stderr
    assert list(tmp_path.iterdir()) == []


def test_version_option_prints_the_codec_mode():
    process = run_python(REPOSITORY_ROOT, "-m", "xfer_assets", "--version", XFER_CODEC="interpreted")
    assert "interpreted codec" in process.stdout


def test_benchmarks_reject_the_interpreted_codec():
    process = run_python(REPOSITORY_ROOT, "-m", "benchmarks", "--only", "nonexistent", XFER_CODEC="interpreted")
    assert process.returncode == 1
    assert "need the compiled codec" in process.stderr
