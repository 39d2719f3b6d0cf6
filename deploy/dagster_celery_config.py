"""Celery worker configuration. Workers import this module from PYTHONPATH."""

import os

broker_url = result_backend = os.environ["REDIS_URL"]

# A step is acknowledged when it ends, so it is requeued if its worker crashes. Redis redelivers
# it after `visibility_timeout` seconds, which must exceed the duration of the longest step.
task_acks_late = True
broker_transport_options = {"visibility_timeout": int(os.environ.get("XFER_STEP_SECONDS", 3600))}

worker_prefetch_multiplier = 1  # no prefetching, so that an idle worker receives the next step
