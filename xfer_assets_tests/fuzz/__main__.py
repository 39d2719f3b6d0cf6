"""Seeded mutation fuzzer: python -m xfer_assets_tests.fuzz PARSER --seconds N --seed S

It fails on an exception other than `XferError`, and if an input exceeds the CPU time limit or the memory limit.
"""

import argparse
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
from itertools import count

from xfer_assets.errors import XferError
from xfer_assets_tests.fuzz.targets import TARGETS

MEMORY_LIMIT_BYTES = 1 << 30
MAX_INPUT_CPU_SECONDS = 2
MAX_INPUT_BYTES = 200_000


class CpuTimeoutError(BaseException):
    """Not an `Exception`, so that no parser can catch it."""


def mutate_input(rng, samples):
    input_data = bytearray(rng.choice(samples))
    for _ in range(rng.choice((0, 1, 1, 2, 3, 8))):
        start, other_sample = rng.randint(0, len(input_data)), rng.choice(samples)
        end, other_start = start + rng.choice((0, 1, 1, 2, 5, 20)), rng.randrange(len(other_sample))
        mutation_selector = rng.randrange(100)
        if mutation_selector < 20:
            input_data[start:end] = b""
        elif mutation_selector < 25:
            del input_data[start:]
        elif mutation_selector < 30:
            input_data[start:end] = rng.randbytes(1)
        elif mutation_selector < 55:
            input_data[start:end] = bytes([rng.choice(b"\0\t\n\r \"'`,;|.:/*\\()[]{}$-+09")])
        elif mutation_selector < 60:
            input_data[start:end] = rng.choice(("é", "٣", "²", "İ", "\u2028", "\ufeff", "😀")).encode()
        elif mutation_selector < 90:
            input_data[start:end] = other_sample[other_start : other_start + rng.randint(1, 30)]
        else:  # repetition exposes recursion and superlinear time
            input_data[start:end] *= rng.choice((2, 2, 3, 3, 10, 10, 50, 300, 2000, 20_000))
        del input_data[MAX_INPUT_BYTES:]
    return bytes(input_data)


def raise_cpu_timeout_error(*_):
    raise CpuTimeoutError(f"Parsing the input exceeded {MAX_INPUT_CPU_SECONDS} s of CPU time")


def run_fuzzer(parser_name, duration_seconds, seed):
    """Return the exit code. The input and settings of an iteration depend only on `seed` and its index."""
    parse_input, samples = TARGETS[parser_name]
    signal.signal(signal.SIGPROF, raise_cpu_timeout_error)
    deadline, rejected_input_count = time.monotonic() + duration_seconds, 0
    for iteration in count(1):
        rng = random.Random(f"{seed}/{iteration}")
        input_data = mutate_input(rng, samples)
        try:
            signal.setitimer(signal.ITIMER_PROF, MAX_INPUT_CPU_SECONDS)
            try:
                parse_input(input_data, rng)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except XferError:
            rejected_input_count += 1
        except Exception, CpuTimeoutError:
            traceback.print_exc(limit=-6)
            with tempfile.NamedTemporaryFile(prefix=f"fuzz-{parser_name}-", delete=False) as input_file:
                input_file.write(input_data)
            print(
                f"{parser_name}: seed {seed}, iteration {iteration} failed on {input_file.name}: {input_data[:300]!r}"
            )
            return 1
        if time.monotonic() > deadline:
            break
    print(f"{parser_name}: seed {seed}, {iteration} inputs, {rejected_input_count} rejected, no failure")
    return 0


if __name__ == "__main__":
    argument_parser = argparse.ArgumentParser(description=__doc__)
    argument_parser.add_argument("parser", choices=TARGETS)
    argument_parser.add_argument("--seconds", type=float, default=10)
    argument_parser.add_argument("--seed", type=int, default=0)
    arguments = argument_parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    sys.exit(run_fuzzer(arguments.parser, arguments.seconds, arguments.seed))
