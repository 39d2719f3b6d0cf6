import subprocess
import sys
import tempfile

from xfer_assets.engine.temporary_directory import create_temporary_directory

KILLED_PROCESS_SCRIPT = """
import os
from xfer_assets.engine.temporary_directory import create_temporary_directory
with create_temporary_directory():
    os.kill(os.getpid(), 9)
"""


def test_directory_of_killed_process_is_deleted_and_active_directory_is_preserved(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with create_temporary_directory() as active_directory:
        subprocess.run([sys.executable, "-c", KILLED_PROCESS_SCRIPT])
        assert len(list(tmp_path.iterdir())) == 2
        with create_temporary_directory() as new_directory:
            assert set(tmp_path.iterdir()) == {active_directory, new_directory}
    assert not list(tmp_path.iterdir())
