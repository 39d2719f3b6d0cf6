#!/bin/sh
# Start one worker per host: it executes one step at a time, and each step uses all CPU cores.
# Run in the Python 3.14 virtual environment that contains xfer-assets and dagster-celery.
PYTHONPATH="$(cd "$(dirname "$0")" && pwd)${PYTHONPATH:+:$PYTHONPATH}"
export PYTHONPATH
exec celery -A dagster_celery.app worker --pool solo --loglevel info "$@"
