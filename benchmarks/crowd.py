"""How hundreds of real agents spread their calls as they wait for, join and lose one scheduler.

Each agent takes about 100 MiB.
"""

import argparse
import socket
import time
from collections import Counter
from contextlib import suppress

from rig import new_rig, row

from harness import free_port, until

WATCH = 15  # seconds


def calls(port):
    """Hold the scheduler's port, hang up on each caller, and count them by tenths of a second."""
    tenths, began = Counter(), time.monotonic()
    with socket.create_server(("127.0.0.1", port), backlog=4096) as server:
        server.settimeout(0.1)
        while time.monotonic() < began + WATCH:
            with suppress(TimeoutError):
                server.accept()[0].close()
                tenths[int((time.monotonic() - began) * 10)] += 1
    return max(tenths.values()), tenths.total() / WATCH / 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=200)
    count, port = parser.parse_args().agents, free_port()
    with new_rig() as rig:
        flags = ["--death-timeout", "1h", "--nthreads", 1, "--no-dashboard"]
        agents = [rig.worker(f"127.0.0.1:{port}", *flags, joins=False) for _ in range(count)]
        until(lambda: all("waiting for" in agent.log for agent in agents), 600)
        row(f"{count} agents", "Calls in the busiest 0.1 s", "In an average one")
        row("waiting", *calls(port))
        scheduler = rig.scheduler(port=port)
        until(lambda: all("1 worker joined" in agent.log for agent in agents), 600)
        scheduler.popen.kill()
        scheduler.popen.wait()
        row("after the loss", *calls(port))
