"""`xfer verify`."""

from datetime import datetime

import click

from xfer_assets.cli.options import DATE_PARAM_TYPE, format_rows_and_bytes
from xfer_assets.errors import format_count


@click.command("verify")
@click.argument("url")
@click.option("--day", type=DATE_PARAM_TYPE, metavar="DAY", help="Verify only this partition.")
def verify_dataset(url: str, day: datetime | None) -> None:
    """Verify the files of a stored dataset against their manifests.

    URL is <destination>/<name>, as in s3://lake/exports/orders.
    """
    from xfer_assets.datasets import verification
    from xfer_assets.engine.partitions import DailyPartition
    from xfer_assets.stores.objects import parse_location

    failure_count = 0
    for asset_name, partition, status in verification.verify_partitions(
        parse_location(url), DailyPartition(day.date()) if day else None
    ):
        if (write_result := status.write_result) and status.state in ("ok", "open"):
            summary = f"{status.state} {format_rows_and_bytes(write_result.row_count, write_result.size_bytes)}"
        else:
            summary = f"BAD {status.state}: {status.reason or 'the data file is missing'}"
            failure_count += 1
        click.echo(f"{asset_name} {partition}  {summary}")
    if failure_count:
        raise click.ClickException(f"{format_count(failure_count, 'file')} failed verification.")
