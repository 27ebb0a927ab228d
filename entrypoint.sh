#!/bin/sh
# Takes over Dask command lines, starts a worker when given none, and runs anything else as it is.
exec dask-agent entrypoint "$@"
