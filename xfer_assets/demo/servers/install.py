"""Installation of conda-forge and npm packages into a cache directory on first use."""

import asyncio
import fcntl
import os
import pwd
import re
import shutil
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from xfer_assets.errors import XferError, import_extra

_SYSTEM_CACHE_DIRECTORY = Path("/var/cache/xfer-assets")


def get_cache_directory() -> Path:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xfer-assets"
    return Path(os.environ.get("XFER_CACHE") or default_directory)


def install_conda_package(spec: str, *, unprivileged: bool = False) -> Path:
    """Install `spec` (such as `mongodb 8.0.*`) if missing, and return its prefix. Executables are in `bin`.

    Set `unprivileged` for a program that runs with `prepare_unprivileged_options`.
    """

    def install_package(prefix: Path) -> None:
        rattler = import_extra("rattler", "sandbox")

        async def install_solved_packages() -> None:
            virtual_packages = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], [spec], virtual_packages=virtual_packages)
            await rattler.install(records, target_prefix=prefix, show_progress=False)

        try:
            asyncio.run(install_solved_packages())
        except Exception as error:  # rattler's errors share no base class
            raise XferError(
                f"Cannot install {spec} from conda-forge: {error}", "Check the network connection."
            ) from None

    return install_package_if_missing(
        _get_unprivileged_cache_directory() if unprivileged else get_cache_directory(), spec, install_package
    )


def prepare_unprivileged_options(directory: Path) -> dict[str, Any]:
    """Return `Popen` options for a server that cannot run as root. If root, chown `directory` to `nobody`."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    if not _is_world_traversable(directory.parent):
        raise XferError(
            f"The server runs as user 'nobody', which has no execute permission on {directory.parent}",
            "Set TMPDIR to a world-traversable directory, such as /tmp.",
        )
    for path in (directory, *directory.rglob("*")):
        os.chown(path, nobody.pw_uid, nobody.pw_gid, follow_symlinks=False)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _is_world_traversable(directory: Path) -> bool:
    """Return True if every existing path component of `directory` is world-executable."""
    path = directory.resolve()
    return all(ancestor.stat().st_mode & stat.S_IXOTH for ancestor in (path, *path.parents) if ancestor.exists())


def _get_unprivileged_cache_directory() -> Path:
    """Return the user's cache directory, or the system's if running as root and `nobody` cannot traverse it."""
    return (
        get_cache_directory()
        if os.geteuid() or _is_world_traversable(get_cache_directory())
        else _SYSTEM_CACHE_DIRECTORY
    )


def install_package_if_missing(directory: Path, spec: str, install_package: Callable[[Path], None]) -> Path:
    prefix = directory / re.sub(r"\W+", "-", spec).strip("-")
    marker_path = prefix / ".installed"
    if marker_path.exists():
        return prefix
    previous_umask = os.umask(0o022)  # the user `nobody` may need read access
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not marker_path.exists():
                shutil.rmtree(prefix, ignore_errors=True)
                install_package(prefix)
                marker_path.touch()
    finally:
        os.umask(previous_umask)
    return prefix
