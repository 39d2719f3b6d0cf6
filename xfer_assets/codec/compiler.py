"""`python -m xfer_assets.codec.compiler [DIRECTORY]` compiles the codec, by default into the user's cache.

A failure, such as a missing C compiler, is only a warning: the same sources then run interpreted.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from . import COMPILED_MODULES, SOURCE_DIRECTORY, compute_build_key, get_cache_directory

# Imports are not followed, so the binaries depend only on the sources in the build key.
_SETUP_SCRIPT = """
import glob, os, setuptools
from mypyc.build import mypycify

options = ["--config-file=", "--follow-imports=skip", "--ignore-missing-imports"]
sources = sorted(glob.glob("xfer_assets/codec/[a-z]*.py"))
extensions = mypycify(options + sources, opt_level="2", debug_level="0", group_name="xfer_assets.codec.native")
for extension in extensions if os.name == "posix" else ():
    extension.extra_compile_args = [*extension.extra_compile_args, "-fvisibility=hidden", "-Wno-error"]
setuptools.setup(name="codec", packages=[], ext_modules=extensions, script_args=["build_ext", "--build-lib=output"])
"""


def compile_codec(parent_directory: Path) -> None:
    """Compile the codec into a subdirectory of `parent_directory`, unless an up-to-date build exists."""
    output_directory = parent_directory / compute_build_key()
    toolchain_file, toolchain_versions = (
        output_directory / "toolchain.txt",
        f"mypy {version('mypy')}, librt {version('librt')}",
    )
    if toolchain_file.exists() and toolchain_file.read_text() == toolchain_versions:
        return
    print(f"Compiling the codec into {output_directory}", file=sys.stderr)
    parent_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent_directory, prefix=".build-") as build_directory:
        package_directory = Path(build_directory, "xfer_assets", "codec")
        package_directory.mkdir(parents=True)
        for directory in (package_directory, package_directory.parent):
            (directory / "__init__.py").touch()
        for module_name in COMPILED_MODULES:
            shutil.copy(SOURCE_DIRECTORY / f"{module_name}.py", package_directory)
        subprocess.run(
            [sys.executable, "-c", _SETUP_SCRIPT],
            cwd=build_directory,
            check=True,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        binary_directory = Path(build_directory, "output", "xfer_assets", "codec")
        (binary_directory / toolchain_file.name).write_text(toolchain_versions)
        if output_directory.name == compute_build_key():  # otherwise a source was edited during the build
            shutil.rmtree(output_directory, ignore_errors=True)
            os.rename(binary_directory, output_directory)


def main() -> None:
    try:
        compile_codec(Path(sys.argv[1]).absolute() if sys.argv[1:] else get_cache_directory())
    except (subprocess.CalledProcessError, OSError) as error:
        error_output = getattr(error, "output", str(error))[-3000:]
        print(
            f"{error_output}\nWarning: the codec was not compiled, so it runs interpreted and slower.", file=sys.stderr
        )


if __name__ == "__main__":
    main()
