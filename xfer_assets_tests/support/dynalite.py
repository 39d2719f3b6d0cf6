"""dynalite, a fake of DynamoDB from npm, for the benchmarks."""

import os
import subprocess
from contextlib import AbstractContextManager
from pathlib import Path

from xfer_assets.demo.servers.dynamodb import start_dynamodb_server
from xfer_assets.demo.servers.install import get_cache_directory, install_conda_package, install_package_if_missing
from xfer_assets.demo.servers.process import Server
from xfer_assets.errors import XferError


def start_dynalite() -> AbstractContextManager[Server]:
    """Start dynalite, which requires Node.js and is 20 times as fast as moto."""
    node_path, modules_directory = install_npm_package("dynalite@4.0.0")
    return start_dynamodb_server(
        [node_path, modules_directory / "dynalite/cli.js", "--path", "data", "--createTableMs", 0]
    )


def install_npm_package(package_spec: str) -> tuple[Path, Path]:
    """Install `package_spec` (such as `dynalite@4.0.0`), and return the paths of `node` and `node_modules`."""
    bin_directory = install_conda_package("nodejs 26.*") / "bin"

    def run_npm_install(prefix: Path) -> None:
        command = [bin_directory / "npm", "install", "--prefix", prefix, "--ignore-scripts"]
        completed_process = subprocess.run(
            [*map(str, command), "--no-audit", "--no-fund", "--no-update-notifier", package_spec],
            env={**os.environ, "PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        if completed_process.returncode:
            raise XferError(f"Cannot install {package_spec} from npm: {completed_process.stderr}", "Check the network.")

    package_directory = install_package_if_missing(get_cache_directory(), package_spec, run_npm_install)
    return bin_directory / "node", package_directory / "node_modules"
