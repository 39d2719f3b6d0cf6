"""On the PYTHONPATH of the tests' subprocesses. Garbage collection takes a sixth of a `dg` or `celery` startup."""

import gc

gc.set_threshold(100_000)
