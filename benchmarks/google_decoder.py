"""Launcher for Google's Datastore decoder, which is installed in a separate virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

from xfer_assets.demo.servers.install import get_cache_directory

_PACKAGES = ["appengine-python-standard==3.1.0", "google-crc32c", "pymongo>=4.13,<5"]


def build_command(*arguments: object) -> list[str]:
    """Return the command that runs `datastore_baseline.py` with `arguments`. The first call installs the decoder."""
    venv_directory = get_cache_directory() / "appengine-python-standard-3-1-0"
    if not (marker_file := venv_directory / ".installed").exists():
        local_uv_path = Path(__file__).parents[1] / ".tools/bin/uv"
        uv_path = shutil.which("uv") or local_uv_path
        subprocess.run([uv_path, "venv", "-q", "--clear", "-p", sys.executable, venv_directory], check=True)
        install_command = [uv_path, "pip", "install", "-q", "--compile-bytecode", "-p", venv_directory, *_PACKAGES]
        subprocess.run(install_command, check=True)
        marker_file.touch()
    script_path = Path(__file__).with_name("datastore_baseline.py")
    return [str(argument) for argument in (venv_directory / "bin/python", "-I", script_path, *arguments)]
