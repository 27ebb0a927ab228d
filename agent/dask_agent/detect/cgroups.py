"""CPU and memory limits from cgroups v1 and v2: the tightest from our own group upwards."""

import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from dask_agent.detect.host import Host, Sourced, whole_number


def memory_limit(host: Host) -> Sourced[int] | None:
    limits = []
    for group in _groups(host, "memory"):
        # Not memory.low or the v1 soft limit: those are protections, not ceilings.
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits.append(Sourced(whole_number(host.read(group / name)) or 0, str(group / name)))
        # v1 tells the limit of parents that a container cannot see.
        stat = group / "memory.stat"
        if hidden := re.search(r"hierarchical_memory_limit (\d{1,20})", host.read(stat)):
            limits.append(Sourced(int(hidden[1]), str(stat)))
    real = (limit for limit in limits if 0 < limit.value < host.memory)
    return min(real, key=lambda limit: limit.value, default=None)


def cpu_quota(host: Host) -> Sourced[int] | None:
    quotas = []
    for group in _groups(host, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            words = " ".join(host.read(group / name) for name in files).split()
            match [whole_number(word) for word in words]:
                case [int(quota), int(period)] if quota and period:
                    quotas.append(Sourced(math.ceil(quota / period), str(group / files[0])))
    return min(quotas, key=lambda quota: quota.value, default=None)


def file_system(host: Host, path: str) -> tuple[str, str]:
    """The mount point and type of the file system that holds `path`."""
    holders = [
        (point, kind)
        for _, point, kind, _ in _mounts(host)
        if PurePosixPath(path).is_relative_to(point)
    ]
    return max(reversed(holders), key=lambda mount: len(mount[0]), default=("/", ""))


def _mounts(host: Host) -> Iterator[tuple[str, str, str, list[str]]]:
    for line in host.read("/proc/self/mountinfo").splitlines():
        before, _, after = line.replace(r"\040", "\0").partition(" - ")
        match before.split(), after.split():
            case [_, _, _, root, point, *_], [kind, *_, options]:
                yield root.replace("\0", " "), point.replace("\0", " "), kind, options.split(",")


def _groups(host: Host, controller: str) -> Iterator[PurePosixPath]:
    """The folder of our cgroup, and of each parent that is mounted."""
    own = {}
    for line in host.read("/proc/self/cgroup").splitlines():
        match line.split(":", 2):
            case [_, controllers, path]:
                own.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for root, point, kind, options in _mounts(host):
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            group = own.get(controller if kind == "cgroup" else "", PurePosixPath(root))
            below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
            yield from (point / part for part in (below, *below.parents))
