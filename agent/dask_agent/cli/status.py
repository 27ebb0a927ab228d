"""`dask-agent status`: this user's agents on this host, and their running clusters."""

import json

from dask_agent.cli.health import ask_agents
from dask_agent.closed.records import running
from dask_agent.log import one_line, size, table


def print_status(as_json: bool) -> None:
    agents, silent = ask_agents()
    clusters = [
        {"address": one.address, "host": one.host, "job": one.job, "dashboard": one.dashboard}
        for one in running()
    ]
    if as_json:
        print(json.dumps({"agents": agents, "silent": silent, "clusters": clusters}, indent=2))
        return
    for agent in agents:
        state = agent["trouble"] or "healthy"
        print(one_line(f"{agent['role']} {agent['pid']}, scheduler {agent['scheduler']}: {state}"))
        rows: list[list[object]] = [
            [
                worker["name"],
                worker["state"],
                worker["card"] or "none",
                size(worker["memory"]) if worker["memory"] else "unknown",
                size(worker["memory_limit"]) if worker["memory_limit"] else "none",
                worker["restarts"],
                worker["deaths"],
            ]
            for worker in agent["workers"]
        ]
        if rows:
            print(
                table([["WORKER", "STATE", "GPU", "MEMORY", "LIMIT", "RESTARTS", "DEATHS"], *rows])
            )
        print()
    if silent:
        print(f"{silent} more did not answer")
    elif not agents:
        print("no agent of yours is running on this host")
    if clusters:
        cells = [[cell or "none" for cell in cluster.values()] for cluster in clusters]
        print(table([["CLUSTER", "HOST", "JOB", "DASHBOARD"], *cells]))
