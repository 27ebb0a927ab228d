"""The supervisor's decisions, to the second, with no process behind them."""

import signal

import pytest

from dask_agent.link.walltime import lead_time
from dask_agent.protocol import LINK, SCHEDULER
from simulation import Simulation, exit_with, hand_over, removal

EVENTS = {
    "answer": lambda s: s.answer(),
    "other versions": lambda s: s.answer(mismatch="versions"),
    "stranger": lambda s: s.answer("B"),
    "join": lambda s: s.join_all(),
    "lost": lambda s: s.watch.unreachable("refused"),
    "heard": lambda s: s.watch.heard(None),
    "unanswered": lambda s: s.watch.unanswered(2),
    "link dies": lambda s: s.process.exited(LINK, exit_with(-9)),
    "TERM": lambda s: s.task.signalled(signal.SIGTERM, False),
}


@pytest.mark.parametrize(
    ("events", "settings", "expected"),
    [
        ({}, {}, (60, 10)),
        ({}, {"death_timeout": 0}, None),
        ({59: "answer", 500: "heard", 950: "heard"}, {}, (959, 10)),  # a slow preload
        ({3: "answer"}, {"death_timeout": 5}, (5, 10)),  # unless the user set a death timeout
        ({3: "other versions", 50: "heard"}, {}, (60, 10)),
        ({2: "join", 10: "lost"}, {}, (70, 11)),
        ({2: "join", 10: "lost", 20: "stranger"}, {}, (20, 11)),
        ({2: "join", 10: "lost", 69: "answer", 70: "lost"}, {}, (130, 11)),
        ({2: "join", 10: "lost", 50: "heard"}, {}, (110, 11)),  # only the link was down
        ({2: "join", 10: "lost"}, {"death_timeout": 0}, None),
        ({2: "join"}, {}, (923, 11)),  # silence: a probe after 21 s, then the stall timeout
        ({2: "join", 10: "link dies"}, {}, (923, 11)),
        ({2: "join", 7: "unanswered"}, {}, (905, 11)),
        ({2: "join", 900: "heard"}, {}, (1821, 11)),
        ({2: "join", 10: "TERM"}, {}, (10, 0)),
    ],
)
def test_when_the_end_is_decided(events, settings, expected):
    simulation = Simulation(**settings)
    role = simulation.role
    for moment, event in events.items():
        EVENTS[event](simulation.wait_until(moment))
    while not role.ending and simulation.agent.next_deadline < 1e6:
        simulation.wait_until(simulation.agent.next_deadline).let_children_end()
    assert (role.ending and (pytest.approx(simulation.now), role.ending.status)) == expected


def die(simulation, worker, record=None, status=-11):
    simulation.process.exited(worker, exit_with(status))
    simulation.pool.removed(worker, record or removal())


def test_a_worker_that_keeps_dying_is_given_up_alone():
    simulation = Simulation(workers=2, nanny=False)
    dying, healthy = simulation.join_all()
    for _ in range(5):
        die(simulation, dying)
        dying = simulation.wait(5).join_all()[-1]
    assert len(simulation.started("worker")) == 6 and not simulation.role.ending
    assert "going on with one worker fewer" in simulation.log
    assert "5 times in a row" in simulation.role.trouble()
    for _ in range(5):
        die(simulation, healthy)
        healthy = simulation.wait(5).join_all()[-1]
    assert simulation.outcome[0] == 13


def test_deaths_after_work_never_count_and_are_folded():
    simulation = Simulation()
    for _ in range(20):
        worker = simulation.join_all()[-1]
        simulation.pool.used(worker)
        die(simulation, worker, removal(tasks=4, running=["a", "b", "c"]))
    assert not simulation.role.ending and len(simulation.started("worker")) == 21
    [[line]] = simulation.ordered("warn_clients")
    assert "on here was killed by SIGSEGV; peak memory 128 MiB of 1.0 GiB" in line
    assert "it had a, b, c and 1 more" in line
    assert "19 more times" in simulation.wait(61).log


def test_a_start_that_a_loss_interrupts_is_bounded_again():
    simulation = Simulation(workers=2, stall_timeout=100)
    first, second = simulation.answer().started("worker")
    simulation.pool.joined(first, "tcp://w:1")
    simulation.watch.unreachable("refused")
    simulation.let_children_end().answer()
    third = simulation.started("worker")[-1]
    for _ in range(30):
        simulation.wait(4).watch.heard(None)
    assert [second] in simulation.ordered("kill") and [third] in simulation.ordered("kill")


@pytest.mark.parametrize(
    ("report", "words"),
    [
        (hand_over(removal(expected=True), moved=9), "moved 9 keys, nothing lost"),
        (hand_over(removal(scattered=2, results=1)), "could not move 1 result and 2 scattered"),
        (hand_over(removal(), shuffles=1), "a shuffle has to restart"),
        (hand_over(None), "what was lost with 1 worker is unknown"),
        (None, "what was lost with 1 worker is unknown"),
    ],
)
def test_the_last_line_says_only_what_was_confirmed(report, words):
    simulation = Simulation()
    [worker] = simulation.join_all()
    simulation.pool.used(worker)
    simulation.task.signalled(signal.SIGTERM, False)
    simulation.process.exited(LINK, exit_with(-9))  # which is not the scheduler's going
    if report:
        simulation.drain.drained(worker, report)
    _, line = simulation.let_children_end().wait(25).outcome
    assert words in line and ("nothing lost" in line) == ("nothing lost" in words)
    assert "scheduler" not in line


def test_teardowns_get_the_grace_and_a_kill_is_logged():
    simulation = Simulation(grace=60)
    [worker] = simulation.join_all()
    simulation.pool.closing(worker, "restart", "")
    assert not simulation.wait(59).ordered("kill")
    assert simulation.wait(2).ordered("kill") and "killing worker" in simulation.log


def test_run_lets_the_command_go_on_after_a_shutdown_during_a_restart():
    simulation = Simulation("run")
    simulation.scheduler.serving("tcp://s:1")
    die(simulation, simulation.join_all()[0])
    [command] = simulation.started("command")
    simulation.watch.unreachable("refused")
    simulation.process.exited(SCHEDULER, exit_with(0))
    assert not simulation.let_children_end().wait(3600).outcome
    assert [command] not in simulation.ordered("kill") and not simulation.ordered("send_signal")
    simulation.process.exited(command, exit_with(5))
    assert simulation.outcome[0] == 5


def test_run_waits_for_late_tasks_and_then_starts_on_what_it_has():
    simulation = Simulation("run", size=3, wait_for_tasks=40)
    simulation.scheduler.serving("tcp://s:1")
    simulation.join_all()
    simulation.assembly.task_joined(1, "there")
    assert not simulation.wait(39).started("command")
    assert "(rank 2), and none from yonder" in simulation.log
    assert simulation.wait(2).started("command") and "going ahead, though" in simulation.log


def test_a_message_that_nobody_handles_is_logged():
    simulation = Simulation()
    simulation.step([("child", ["PoolEvents", "jioned", [], {}])])
    assert "PoolEvents.jioned" in simulation.log


@pytest.mark.parametrize("length", [60, 3600, 86400])
def test_jobs_leave_staggered_and_work_for_most_of_their_time(length):
    leads = [lead_time(length, str(job)) for job in range(1000, 1100)]
    assert max(leads) <= min(0.3 * length, 600) and max(leads) > 1.8 * min(leads)


@pytest.mark.parametrize("status", [0, 1])
@pytest.mark.parametrize("is_lost", [True, False])
def test_dasks_own_exit_status_stands_only_if_its_scheduler_is_there(status, is_lost):
    agent = Simulation(fallback="guard the command").answer()
    agent.process.exited(agent.started("command")[-1], exit_with(status))
    if is_lost:
        agent.wait(0.5).watch.unreachable("refused")
    assert agent.wait(5).outcome[0] == (11 if is_lost else status)
