"""Hatch build hook that adds the compiled codec to a wheel. If compilation fails, the wheel is pure Python."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CodecBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._temporary_directory = tempfile.TemporaryDirectory()
        if version == "editable" or os.environ.get("XFER_CODEC") == "interpreted":
            return  # a checkout is compiled by `make codec`
        # `codec` runs as a top-level package, because `xfer_assets` imports dependencies absent at build time.
        output_directory = self._temporary_directory.name
        command = [sys.executable, "-B", "-m", "codec.compiler", output_directory]
        environment = {**os.environ, "PYTHONSAFEPATH": ""}
        subprocess.run(command, cwd=Path(self.root, "xfer_assets"), env=environment, check=True)
        if os.listdir(output_directory):
            build_data["force_include"][output_directory] = "xfer_assets/codec/_compiled"
            build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._temporary_directory.cleanup()
