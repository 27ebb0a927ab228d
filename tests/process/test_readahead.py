"""The record of a start makes the next one quicker, and never makes it different."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from dask_agent.readahead import record, recording
from harness import need, until

# Waiting is what tells the agent that files are slow.
PROGRAM = """
import os, sys, time
from dask_agent import readahead
for _ in range(20): time.sleep(0.001)
readahead.{call}("test")
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
{code}
"""
REPORT = (
    "import mine; print(mine.VALUE, 'disk' if any('mine' in one for one in opened) else 'record')"
)


@pytest.fixture
def source(lab, monkeypatch):
    monkeypatch.setattr(recording, "SETTLED_AFTER", -1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(lab.folder / "cache"))
    lab.env["XDG_CACHE_HOME"] = str(lab.folder / "cache")
    lab.env.pop("PYTHONDONTWRITEBYTECODE", None)
    return lab.write("mine.py", "VALUE = 1")


def save(*sources, name="test"):
    path = record.own_path(name)
    recording.update(path, record.Record(os.devnull), list(map(str, sources)), os.getpid())
    return Path(path)


def output(lab, code=REPORT, call="use"):
    command = [sys.executable, "-c", PROGRAM.format(call=call, code=code)]
    result = subprocess.run(command, env=lab.env, capture_output=True, text=True, timeout=60)
    assert not result.stderr
    return result.stdout.strip()


def test_a_start_records_what_its_forks_import_and_leaves_nothing_running(lab, source):
    code = """
if os.fork() == 0:
    time.sleep(max(0, os.stat('mine.py').st_ctime + 2.1 - time.time()))  # too new to be kept
    import mine
    os._exit(0)
os.wait()
print('threads', len(os.listdir('/proc/self/task')))
time.sleep(600)
"""
    first = lab.start(sys.executable, "-c", PROGRAM.format(call="start", code=code))
    first.logs("threads 1")
    until(lambda: output(lab) == "1 record")
    first.signal(9)
    until(lambda: not first.tree())
    assert output(lab, call="start") == "1 record"


def test_a_module_looks_as_it_does_without_us(lab, source):
    source.write_text("def f():\n    'Text.'")
    code = "import mine, inspect; print(type(mine.__loader__), mine.__spec__.cached, mine.f.__doc__, mine.f.__code__.co_filename, inspect.getsource(mine.f))"
    usual = output(lab, code)
    save(source)
    assert output(lab, code) == usual


def test_an_edit_that_keeps_size_and_time_is_seen(lab, source):
    save(source)
    assert output(lab) == "1 record"
    before = source.stat()
    source.write_text("VALUE = 2")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert output(lab) == "2 disk"


def test_a_removed_or_shadowed_module_is_not_served(lab, source):
    save(source)
    lab.write("mine/__init__.py", "VALUE = 3")
    assert output(lab) == "3 disk"
    source.unlink()
    (lab.folder / "mine").rename(lab.folder / "gone")
    assert output(lab, "try: import mine\nexcept ImportError: print('absent')") == "absent"


def test_a_pyc_that_python_wrongly_trusts_is_not_preserved(lab, source):
    os.utime(source, (1000.1, 1000.1))
    output(lab)
    [pyc] = lab.folder.glob("__pycache__/mine*")
    os.utime(pyc, (1000.2, 1000.2))
    source.write_text("VALUE = 2")
    os.utime(source, (1000.3, 1000.3))
    save(source)
    assert output(lab) == "2 record"


def test_a_file_that_may_still_be_changing_is_not_recorded(source, monkeypatch):
    monkeypatch.setattr(recording, "SETTLED_AFTER", 600)
    assert not save(source).exists()


def test_a_loader_that_rewrites_code_still_does(lab, source):
    save(source)
    code = f"""
from importlib.machinery import SourceFileLoader
class Rewriting(SourceFileLoader):
    def source_to_code(self, data, path, *_): return compile('print(4)', path, 'exec')
exec(Rewriting('mine', {str(source)!r}).get_code('mine'))
"""
    assert output(lab, code) == "4"


def test_other_interpreter_options_have_another_record(lab, source):
    save(source)
    lab.env["PYTHONOPTIMIZE"] = "1"
    assert output(lab) == "1 disk"


def test_any_damage_is_noticed(source):
    path = save(source)
    whole = path.read_bytes()
    for position in [*range(12), *range(12, len(whole), 37), len(whole) - 1]:
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            found = record.Record(str(path))
            assert found.code(str(source)) is None
            found.close()
    assert save(source).read_bytes()[-50:] == whole[-50:]


@pytest.mark.parametrize("kind", ["another user's", "writable by others", "link", "pipe"])
def test_only_the_users_own_file_is_trusted(lab, source, kind):
    path = save(source)
    if kind == "another user's":
        need(root=True)
        os.chown(path, 65534, 65534)
    elif kind == "writable by others":
        path.chmod(0o620)
    elif kind == "link":
        path.symlink_to(path.rename(lab.folder / "elsewhere"))
    else:
        path.unlink()
        os.mkfifo(path)
    assert output(lab) == "1 disk"


@pytest.mark.parametrize("cache", ["/dev/null", "/proc/none", "relative"])
def test_an_unusable_cache_folder_costs_only_speed(lab, source, cache):
    lab.env["XDG_CACHE_HOME"] = cache
    assert output(lab, call="start") == "1 disk"


def test_descriptors_that_a_task_reuses_are_left_alone(lab, source):
    save(source)
    theirs = lab.write("data", "")
    code = f"os.closerange(3, 99); files = [open({str(theirs)!r}, 'a') for _ in range(9)]; {REPORT}"
    assert output(lab, code, call="start") == "1 disk"
    assert theirs.read_text() == ""


def test_one_node_writes_at_a_time_and_a_dead_one_is_not_waited_for(lab, source):
    path = save(source)
    assert path.stat().st_mode & 0o777 == 0o600
    before, other = path.stat().st_ino, lab.write("other.py", "")
    assert save(source).stat().st_ino == before  # nothing was missing
    unfinished = lab.write(f"{path}.new", "")
    assert save(other).stat().st_ino == before
    os.utime(unfinished, (0, 0))
    assert list(record.Record(str(save(other))).modules) == [str(other), str(source)]
    assert list(path.parent.iterdir()) == [path]


def test_sizes_are_bounded(lab, source, monkeypatch):
    monkeypatch.setattr(record, "MAX_BYTES", 100_000)
    monkeypatch.setattr(recording, "_MAX_FOLDER_BYTES", 250_000)
    old, new = (lab.write(f"{name}.py", f"X = '{'x' * 60_000}'") for name in ("old", "new"))
    save(old)
    assert list(record.Record(str(save(new))).modules) == [str(new)]
    folder = [save(new, name=str(number)) for number in range(8)][-1].parent
    assert 60_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 250_000
