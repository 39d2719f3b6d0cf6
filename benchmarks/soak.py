"""python -m benchmarks.soak: kill runs and workers of every pipeline, and verify the resulting state."""

import random
import time
from collections import Counter, defaultdict

import click

from xfer_assets_tests.faults import faults
from xfer_assets_tests.faults.cases import PIPELINE_CASES
from xfer_assets_tests.faults.environment import FaultEnvironment
from xfer_assets_tests.faults.multi_partition_cases import MULTI_PARTITION_CASES
from xfer_assets_tests.faults.trials import PipelineUnderTest

_CASES = PIPELINE_CASES + MULTI_PARTITION_CASES
FAULT_NAMES = ["kill_run", "kill_worker", "start_concurrent_run", "inject_network_faults"]
DATA_STATES = ["old", "mixed", "new"]


@click.command()
@click.option("--trials", "trial_count", default=1000, help="Total number of trials, divided among the pipelines.")
@click.option("--only", "case_names", multiple=True, type=click.Choice([case_class.__name__ for case_class in _CASES]))
@click.option(
    "--fault", "fault_names", multiple=True, type=click.Choice(FAULT_NAMES), help="Default: kill_run and kill_worker."
)
@click.option(
    "--part",
    "part_selection",
    type=(int, int),
    default=(1, 1),
    metavar="I N",
    help="Run only part I of N of the trials.",
)
@click.option("--seed", default=0)
def main(
    trial_count: int,
    case_names: tuple[str, ...],
    fault_names: tuple[str, ...],
    part_selection: tuple[int, int],
    seed: int,
) -> None:
    """Print the trial results by pipeline, and exit with code 1 if any trial violated an invariant."""
    case_classes = [case_class for case_class in _CASES if not case_names or case_class.__name__ in case_names]
    fault_names = fault_names or ("kill_run", "kill_worker", "kill_run")
    counters_by_case, start_time = defaultdict(Counter), time.monotonic()
    part_number, part_count = part_selection
    with FaultEnvironment() as environment:
        pipelines_by_case_and_directory = {}
        for trial_index in range(
            trial_count * (part_number - 1) // part_count, trial_count * part_number // part_count
        ):
            case_class = case_classes[trial_index * len(case_classes) // trial_count]
            fault_name = fault_names[trial_index % len(fault_names)]
            output_directory = (
                environment.directory / "out" if case_class.supports_local_output and trial_index % 2 else None
            )
            counters = counters_by_case[case_class.__name__]
            try:
                if (case_class, output_directory) not in pipelines_by_case_and_directory:
                    pipelines_by_case_and_directory[case_class, output_directory] = PipelineUnderTest(
                        environment, case_class, output_directory
                    )
                rng = random.Random(f"{seed}/{trial_index}")
                trial_result = faults.inject_fault(
                    pipelines_by_case_and_directory[case_class, output_directory], getattr(faults, fault_name), rng
                )
            except AssertionError as violation:
                click.echo(f"Trial {trial_index}, {case_class.__name__}, {fault_name}: {violation}", err=True)
                pipelines_by_case_and_directory.pop((case_class, output_directory), None)
                counters.update([fault_name, "violations"])
                continue
            counters.update([fault_name, trial_result.data_state])
            counters.update(errors=bool(trial_result.error_messages), leaks=bool(trial_result.leaked_resources))
    _print_summary(counters_by_case, [*dict.fromkeys(fault_names), *DATA_STATES, "errors", "leaks", "violations"])
    click.echo(f"{time.monotonic() - start_time:.0f} seconds")
    raise SystemExit(any(counters["violations"] for counters in counters_by_case.values()))


def _print_summary(counters_by_case: dict[str, Counter[str]], columns: list[str]) -> None:
    click.echo(f"{'':<20}" + "".join(f"{column:>12}" for column in columns))
    for case_name, counters in {**counters_by_case, "all": sum(counters_by_case.values(), Counter())}.items():
        click.echo(f"{case_name:<20}" + "".join(f"{counters[column]:>12}" for column in columns))


if __name__ == "__main__":
    main()
