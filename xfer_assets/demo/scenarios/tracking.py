"""Import and report scenario: Datastore backups of purchases.

When run as a module, it writes a new backup to the demo bucket to trigger the sensor.
"""

import os
import random
import shlex
import sys
from datetime import UTC, datetime, timedelta

import click

from xfer_assets.demo import sample_backups
from xfer_assets.demo.sample_backups import GeoPoint, Key, encode_entity
from xfer_assets.demo.scenarios import DemoScenario
from xfer_assets.demo.servers.mailpit import start_mailpit
from xfer_assets.demo.servers.minio import BUCKET, start_minio
from xfer_assets.demo.servers.mongod import start_mongod
from xfer_assets.engine.partitions import DailyPartition
from xfer_assets.errors import XferError, get_required_env
from xfer_assets.stores.objects import StoragePath, parse_location

_LOCATIONS_BY_COUNTRY = {"DE": GeoPoint(52.52, 13.4), "JP": GeoPoint(35.68, 139.69), "BR": GeoPoint(-23.55, -46.63)}
_CUSTOMER_COUNT = 200


def _generate_purchase(entity_id: int, partition: DailyPartition, rng: random.Random) -> bytes:
    country = rng.choice(list(_LOCATIONS_BY_COUNTRY))
    properties = {
        "At": partition.start + timedelta(seconds=rng.randrange(86_400)),
        "Country": country,
        "Customer": Key(("Customer", rng.randint(1, _CUSTOMER_COUNT))),
        "Device": {"os": rng.choice(["android", "ios"]), "version": rng.randint(12, 18)},
        "Location": _LOCATIONS_BY_COUNTRY[country],
        "Revenue": rng.randrange(99, 9_999) / 100,
        "Tags": rng.sample(["gift", "sale", "first", "app"], rng.randint(0, 2)),
    }
    return encode_entity(Key(("Purchase", entity_id)), properties)


def write_backup(partition: DailyPartition, rng: random.Random) -> StoragePath:
    """Write a managed export for `partition`, overwriting any existing export, and return its directory."""
    # The keys depend only on the partition, because an import rejects an overwritten backup that lacks stored keys.
    end_id = random.Random(partition.key).randint(1500, 3000)
    entities_by_kind = {
        "Customer": [
            encode_entity(Key(("Customer", entity_id)), {"Name": f"Customer {entity_id}"})
            for entity_id in range(1, _CUSTOMER_COUNT + 1)
        ],
        "Purchase": [_generate_purchase(entity_id, partition, rng) for entity_id in range(1, end_id)],
    }
    directory = parse_location(f"s3://{BUCKET}/backups/tracking/{partition}")
    sample_backups.write_files(
        directory, sample_backups.build_managed_export(entities_by_kind, min(partition.end, datetime.now(UTC)))
    )
    return directory


def _seed_data(partitions: list[DailyPartition]) -> str:
    rng = random.Random(1)
    for partition in partitions:
        write_backup(partition, rng)
    return (
        f"To write a new backup from that shell:  {shlex.quote(sys.executable)} -m {__name__}\n"
        f"The sensor tracking_backups then imports it, and the report is emailed to:  "
        f"{os.environ['MAILPIT_URL']}"
    )


@click.command()
@click.argument("day", required=False, type=click.DateTime(["%Y-%m-%d"]))
def _main(day: datetime | None) -> None:
    """Write a new backup for DAY (default: today) to the running demo's bucket."""
    try:
        # Require the demo environment, so that a production bucket is never written to.
        get_required_env("XFER_DEMO_SCENARIOS", "the env.sh whose path `xfer demo` prints")
        directory = write_backup(DailyPartition(day.date()) if day else DailyPartition.get_today(), random.Random())
    except XferError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Wrote {directory}. Monitor the sensor tracking_backups in the UI.")


SCENARIO = DemoScenario("tracking", [start_mongod, start_minio, start_mailpit], _seed_data)

if __name__ == "__main__":
    _main()
