"""The `xfer` command. Subcommands import their dependencies lazily to minimize the startup time of --help."""

import gc
import os
import signal
import sys
from typing import Any

import click

from xfer_assets.cli.demo import run_demo
from xfer_assets.cli.discover import discover_collections
from xfer_assets.cli.env_file import add_env_file_loading
from xfer_assets.cli.erase import erase_documents
from xfer_assets.cli.init import init_project
from xfer_assets.cli.restore import restore_collection
from xfer_assets.cli.run import run_pipelines
from xfer_assets.cli.status import show_status
from xfer_assets.cli.verify import verify_dataset
from xfer_assets.codec import IS_COMPILED
from xfer_assets.errors import XferError

_CODEC_DESCRIPTION = (
    "compiled codec" if IS_COMPILED else "interpreted codec: slower; compiling it requires a C compiler"
)


class _CommandGroup(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except XferError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            hint = " Committed partitions are retained; rerun the remaining partitions."
            click.echo(f"Interrupted.{hint if ctx.invoked_subcommand == 'run' else ''}", err=True)
            ctx.exit(130)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="xfer-assets", message=f"%(prog)s, version %(version)s ({_CODEC_DESCRIPTION})")
def xfer() -> None:
    """Move data between document stores and files, one daily partition at a time."""


for command in (
    run_demo,
    discover_collections,
    erase_documents,
    init_project,
    restore_collection,
    run_pipelines,
    show_status,
    verify_dataset,
):
    xfer.add_command(command if command in (run_demo, init_project) else add_env_file_loading(command))


def main() -> None:
    # A background job inherits SIG_IGN for SIGINT, which Dagster would copy to SIGTERM as well.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    # Importing Dagster allocates 500,000 long-lived objects: garbage collection passes cost 0.4 s,
    # and deallocation at exit another 0.2 s.
    gc.set_threshold(500_000)
    try:
        xfer()
    except SystemExit as system_exit:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(int(system_exit.code or 0))
