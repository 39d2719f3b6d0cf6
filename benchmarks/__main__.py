"""python -m benchmarks [NAME...] [--scale X]... [--only CASE]... [--repeat N] [--interfaces]"""

import os
import pkgutil
from collections.abc import Sequence
from importlib import import_module
from itertools import product

import click

import benchmarks
from benchmarks.harness import MEASURE_ALL_INTERFACES, BenchmarkOptions, require_compiled_codec

BENCHMARK_NAMES = [
    module.name.removeprefix("bench_")
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if module.name.startswith("bench_")
]


@click.command()
@click.argument("benchmark_names", nargs=-1, type=click.Choice(BENCHMARK_NAMES))
@click.option("--scale", "scale_factors", multiple=True, default=[1.0], help="Multiplies the size of every input.")
@click.option("--only", "case_filters", multiple=True, help="Run only the cases whose name contains this substring.")
@click.option(
    "--repeat",
    "repeat_count",
    default=1,
    help="Number of runs per command, except in `incremental`; the median is reported.",
)
@click.option("--interfaces", "measure_all_interfaces", is_flag=True, help="Also measure Dagster and the Python API.")
def main(
    benchmark_names: Sequence[str],
    scale_factors: Sequence[float],
    case_filters: Sequence[str],
    repeat_count: int,
    measure_all_interfaces: bool,
) -> None:
    """Run xfer and each baseline sequentially, verify that their outputs match, and print the speedups."""
    require_compiled_codec()
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "true"
    MEASURE_ALL_INTERFACES.set(measure_all_interfaces)
    for benchmark_name, scale_factor in product(benchmark_names or BENCHMARK_NAMES, scale_factors):
        import_module(f"benchmarks.bench_{benchmark_name}").main(
            BenchmarkOptions(scale_factor, case_filters, repeat_count)
        )


main()
