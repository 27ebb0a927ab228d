"""The supervisor's roles with no process behind them: events in, orders and an outcome out."""

import math
from dataclasses import asdict

from dask_agent import protocol
from dask_agent.config.settings import Settings
from dask_agent.plan.model import Request
from dask_agent.supervisor.agent import Agent
from dask_agent.supervisor.context import task_process

TASK = 1
ROLES = {
    "worker": {},
    "worker without nannies": {"nanny": False},
    "first task": {"command": "run", "size": 2},
    "first task, early": {"command": "run", "size": 2, "early": True},
    "first task, no workers": {"command": "run", "size": 2, "workers": 0},
    "only task": {"command": "run"},
    "other task": {"command": "run", "size": 2, "rank": 1},
    "scheduler": {"command": "scheduler", "workers": 0},
    "worker guard": {"command": "guard", "workers": 0, "is_dask": True},
    "command guard": {"command": "guard", "workers": 0},
}


def exit_with(status, oom_killed=False):
    return protocol.Exit(status=status, cpu_seconds=1, peak_memory=1 << 27, oom_killed=oom_killed)


def removal(**fields):
    nothing = {"expected": False, "evicted": False, "running": [], "tasks": 0}
    return nothing | {"results": 0, "scattered": 0} | fields


def hand_over(record, **fields):
    return {
        "removal": record,
        "moved": 0,
        "tasks_sent_back": 0,
        "actors": 0,
        "shuffles": 0,
    } | fields


class Simulation:
    """Each attribute named for a group of events, such as `pool`, delivers one at `now`."""

    def __init__(
        self,
        command="worker",
        workers=1,
        nanny=True,
        rank=0,
        size=1,
        is_dask=False,
        early=False,
        fallback=None,
        **settings,
    ):
        self.now = 0.0
        self.orders = []  # (when, to, method, args)
        self.outcome = None
        self.agent = Agent(Request(command, {}, {}, command_is_dask=is_dask), "", shares=False)
        for name in ("boot", "process", "watch", "pool", "drain", "scheduler", "assembly", "rendezvous", "guest"):  # fmt: skip
            group = getattr(protocol, f"{name.upper()}_EVENTS")
            setattr(self, name, group.sender(lambda event: self.step([("child", event)])))
        self.task = protocol.TASK_EVENTS.sender(
            lambda event: self.step([(task_process(TASK), event)])
        )
        self.agent.add_task(0, TASK, {})
        info = {"name": None, "nthreads": 1, "memory_limit": 1 << 30, "card": None}
        config = protocol.SupervisorConfig(
            settings=asdict(Settings(**{"grace": 25} | settings)),
            workers=[info] * workers,
            nanny=nanny,
            early_address=None,
            ignored_signals=[],
            target="tcp://s:1",
            host="here",
            rank=rank,
            size=size,
            local_size=1,
            job_hosts=["here", "there", "yonder"][:size],
            has_early_command=early,
            has_report=False,
        )
        self.boot.planned(TASK, config, [], "")
        self.boot.imported(fallback, [])
        self.role = self.agent.roles[TASK]

    def step(self, events):
        for to, (_, method, args, kwargs) in self.agent.step(self.now, events):
            self.orders.append((self.now, to, method, [*args, *kwargs.values()]))
            if method == "exit":
                self.outcome = tuple(args)

    def wait_until(self, moment):
        """Or until the agent exits, at which the clock stops."""
        while not self.outcome and self.agent.next_deadline <= moment < math.inf:
            self.now = max(self.now, self.agent.next_deadline)
            self.step([])
        if not self.outcome:
            self.now = moment
        return self

    def wait(self, seconds):
        return self.wait_until(self.now + seconds)

    def ordered(self, method):
        return [args for _, _, name, args in self.orders if name == method]

    def started(self, kind):
        """The ids of all processes of this kind that have been ordered, the latest last."""
        everything = (arg for *_, method, args in self.orders if "start" in method for arg in args)
        if self.role.config["has_early_command"]:
            everything = [protocol.EARLY_COMMAND, *everything]
        return [arg for arg in everything if str(arg).startswith(kind + "-")]

    @property
    def log(self):
        return "\n".join(args[2] for args in self.ordered("log"))

    def answer(self, id="A", authenticated=False, mismatch=""):
        self.watch.answered("tcp://s:1", id, authenticated, mismatch)
        return self

    def join_all(self):
        self.answer()
        for worker in self.started("worker"):
            self.pool.joined(worker, f"tcp://{worker}")
        return self.started("worker")

    def let_children_end(self):
        """As real ones do when they are told to close, or are killed."""
        ended = set()
        while not self.outcome:
            told = {to for _, to, method, _ in self.orders if method == "close"}
            told |= {args[0] for args in self.ordered("kill")}
            if not told - ended:
                break
            process = min(told - ended)
            ended.add(process)
            self.process.exited(process, exit_with(0))
        return self
