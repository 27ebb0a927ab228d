# Not run: it has been checked only by passing its commands to the agent.
#   docker compose -f containers/compose.yaml up --scale worker=3
x-image: &image
  build: { context: .., dockerfile: containers/Dockerfile }
  read_only: true
  tmpfs: ["/tmp:mode=1777"]

services:
  scheduler:
    <<: *image
    command: [dask, scheduler]
    ports: ["127.0.0.1:8786:8786"]
  worker:
    <<: *image
    command: [dask, worker, "tcp://scheduler:8786", --grace, 55s]
    stop_grace_period: 60s
    cpus: 2
    mem_limit: 4g
