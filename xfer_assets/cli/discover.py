"""`xfer discover`."""

import click


@click.command("discover")
@click.argument("database")
@click.option("--destination", required=True, metavar="URL", help="A local path or an s3:// URL.")
@click.option("--uri-env", default="MONGO_URI", metavar="NAME", help="Environment variable with the MongoDB URI.")
def discover_collections(database: str, destination: str, uri_env: str) -> None:
    """Print a MongoDatabaseExport that exports DATABASE to Parquet.

    The command requires only the `read` role, writes nothing, and prints no document values.
    """
    if not uri_env.isidentifier():
        raise click.UsageError("--uri-env must be the name of an environment variable, not its value.")

    from xfer_assets.pipelines.mongo_export.discover import discover_database
    from xfer_assets.stores.objects import parse_location

    if "{{" not in destination:
        parse_location(destination).ensure_writable()
    click.echo(discover_database(uri_env, database, destination).encode())
