"""The commands. Those that start something return a Request for the supervisor."""

import os
from collections.abc import Callable
from itertools import groupby
from typing import Any

import click

import dask_agent
from dask_agent.cli import flags, takeover
from dask_agent.cli.requests import command_to_run, given_flags, guard_request, worker_request
from dask_agent.exits import BadInput
from dask_agent.plan.model import Request

_LENIENT = {"ignore_unknown_options": True}
_WORKER_LINE = click.argument(
    "words", nargs=-1, type=click.UNPROCESSED, metavar="[SCHEDULER] [FLAGS]"
)
_VERSION = click.version_option(dask_agent.__version__, prog_name="dask-agent")


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = flags.modernise(args)
        if self.name in ("run", "guard") and "--" in args:
            ctx.meta["command"], args = args[args.index("--") + 1 :], args[: args.index("--")]
        ctx.meta["left to preloads"] = flags.left_to_preloads(args)
        return super().parse_args(ctx, args)

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        left = ctx.meta.get("left to preloads", ())
        return [param for param in super().get_params(ctx) if param not in left]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (one for one in self.get_params(ctx) if isinstance(one, click.Option))
        for title, group in groupby(options, lambda one: getattr(one, "group", "")):
            if rows := [row for one in group if (row := one.get_help_record(ctx))]:
                with formatter.section(title or "Other"):
                    formatter.write_dl(rows)


@click.group()
@_VERSION
def cli() -> None:
    """Start Dask workers in containers and batch jobs.

    Besides these commands, it takes over any Dask worker or scheduler command line, as in
    'dask-agent dask worker tcp://host:8786', and runs any other program untouched.
    """


def invoke(args: list[str]) -> Any:
    try:
        return cli.main(args or ["--help"], "dask-agent", standalone_mode=False)
    except click.UsageError as error:
        where = error.ctx.command_path if error.ctx else "dask-agent"
        raise BadInput(f"{error.format_message()} See '{where} --help'.") from None
    except click.Abort:
        raise KeyboardInterrupt from None


def _command(
    params: list[flags.Flag], usage: str, group: click.Group = cli
) -> Callable[[Callable[..., Any]], click.Command]:
    """A command that takes these flags, and any other words as `words`."""
    words = click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, metavar=usage)
    return group.command(cls=Command, params=[words, *params], context_settings=_LENIENT)


@_command(flags.WORKER, "[SCHEDULER] [PRELOAD_ARGS]...")
@_VERSION
@click.pass_context
def worker(ctx: click.Context, /, **_: Any) -> Request:
    """Start and supervise this task's workers.

    SCHEDULER is an address such as tcp://host:8786. It defaults to DASK_SCHEDULER_ADDRESS.
    """
    return worker_request(ctx)


def _as_worker(words: tuple[str, ...]) -> Request:
    """The request that these words would make. Nothing is run, whatever they name."""
    args = takeover.unwrap(list(words))
    if takeover.asks_for_help(args):
        ours = ["worker", "--version"]  # click has answered --help already
    elif len(args) == len(words):
        ours = takeover.take_over(args) or ["worker", *args]
    elif args[:1] and args[0] in takeover.SUPERVISED:
        ours = args
    elif (taken_over := takeover.take_over(args)) is not None:
        ours = taken_over
    else:
        raise BadInput(
            f"{' '.join(['dask-agent', *args[:1]])!r} starts no worker or scheduler of ours; "
            "pass the flags of 'worker', or a Dask command line"
        )
    request = invoke(ours)
    if not isinstance(request, Request):  # --version, which has been answered
        raise click.exceptions.Exit
    return request


@cli.command(context_settings=_LENIENT)
@_WORKER_LINE
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def plan(words: tuple[str, ...], as_json: bool) -> None:
    """Print what 'worker' would start, and why.

    Takes the flags of 'worker', or a whole command line such as 'dask cuda worker ...'.
    It starts nothing and needs no scheduler.
    """
    from dask_agent.cli.inspect import print_plan

    print_plan(_as_worker(words), as_json)


@_command(flags.RUN, "-- COMMAND...")
@click.pass_context
def run(ctx: click.Context, /, **_: Any) -> Request:
    """Be a cluster for the life of COMMAND.

    A plain Client() in COMMAND connects to it. Under srun, blaunch or mpirun it spans the
    allocation, and COMMAND runs once. The exit status is COMMAND's.
    """
    command = command_to_run(ctx)
    return worker_request(ctx, "run")._replace(command=command)


@_command(flags.SCHEDULER, "[DASK_SCHEDULER_FLAGS]...")
@_VERSION
@click.pass_context
def scheduler(ctx: click.Context, /, words: tuple[str, ...], **_: Any) -> Request:
    """Start and supervise a scheduler.

    Takes every flag of 'dask scheduler' too.
    """
    return Request("scheduler", given_flags(ctx), dict(os.environ), list(words))


@_command(flags.GUARD, "[SCHEDULER] -- COMMAND...")
@click.pass_context
def guard(ctx: click.Context, /, **_: Any) -> Request:
    """Put the watchdog around a worker command.

    COMMAND runs as it is, and its environment needs no dask-agent.
    """
    return guard_request(ctx, worker)


@cli.command(context_settings=_LENIENT)
@_WORKER_LINE
def doctor(words: tuple[str, ...]) -> int:
    """Find out why a worker cannot join.

    Takes the flags of 'worker', or the whole command line that fails.
    """
    from dask_agent.cli.inspect import examine

    return examine(_as_worker(words))


@cli.command()
@click.option("--live", is_flag=True, help="Ask only whether the agent is still doing its job.")
@click.option("--pid", metavar="PID", help="Ask this agent. Default: every one of yours here.")
def health(**_: Any) -> None:
    """Exit 0 while the workers are joined, else 1."""
    # Only its help is here: `main` answers it without importing click.


@cli.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(as_json: bool) -> None:
    """Show your agents on this host, and your running clusters."""
    from dask_agent.cli.status import print_status

    print_status(as_json)


@cli.group()
def config() -> None:
    """Pack config to send, or show it as received."""


@_command(flags.CONFIG, "", config)
@click.option(
    "--include",
    metavar="KEY",
    multiple=True,
    help="Send this key although it is secret or local to this host. May repeat.",
)
@click.option(
    "--file", metavar="FILE", help="Write the config to this private file, and pass only its path."
)
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1),
    help="The most characters allowed. Default: what Linux allows.",
)
@click.pass_context
def pack(
    ctx: click.Context, /, include: tuple[str, ...], file: str | None, limit: int | None, **_: Any
) -> None:
    """Print NAME=VALUE, which carries this config."""
    from dask_agent.cli.inspect import print_packed

    print_packed(worker_request(ctx, "run").flags, include, file, limit)


@_command(flags.CONFIG, "", config)
@click.option("--all", "everything", is_flag=True, help="Show Dask's defaults too.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.pass_context
def show(ctx: click.Context, /, everything: bool, as_json: bool, **_: Any) -> None:
    """Print the config that a worker would get, with each key's source."""
    from dask_agent.cli.inspect import print_config

    print_config(worker_request(ctx, "run").flags, everything, as_json)
