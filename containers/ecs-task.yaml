# Not run: it has been checked only by passing its command to the agent.
#   aws ecs register-task-definition --cli-input-yaml file://containers/ecs-task.yaml
family: dask-gpu-worker
containerDefinitions:
  - name: dask-worker
    image: dask-agent
    command: [dask-cuda-worker, --nthreads, "1", --memory-limit, 4096MB, --death-timeout, "60"]
    environment:
      - { name: DASK_SCHEDULER_ADDRESS, value: "tcp://scheduler.internal:8786" }
      - { name: DASK_AGENT__GRACE, value: 115s }
    stopTimeout: 120
    memory: 4096
    resourceRequirements: [{ type: GPU, value: "1" }]
    healthCheck: { command: [CMD, dask-agent, health], startPeriod: 60 }
