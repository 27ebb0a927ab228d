"""What a GPU is, how a process is pinned to some, and which of NVIDIA's CUDA would show."""

import ctypes
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dask_agent.exits import GpuUnusable

NVIDIA, AMD = "nvidia", "amd"
MASK = "CUDA_VISIBLE_DEVICES"
ROCR_MASK = "ROCR_VISIBLE_DEVICES"
HIP_MASK = "HIP_VISIBLE_DEVICES"
MASKS = (MASK, ROCR_MASK, HIP_MASK)
NVML_LIBRARY = "libnvidia-ml.so.1"
NVML_SCRIPT = Path(__file__).with_name("nvml.py")

Card = Mapping[str, Any]


class Gpu(NamedTuple):
    """A whole card or a MIG slice."""

    uuid: str  # for an AMD card that has none, its device's name
    name: str
    memory: int | None
    capability: float | None
    cpus: tuple[int, ...]
    vendor: str = NVIDIA
    position: int = 0  # among the host's, whatever the mask

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")


class Found(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    source: str = ""  # how they were found, or why there are none
    warnings: tuple[str, ...] = ()
    all_cards_answer: bool = True
    all_hidden: bool = False  # the host has a driver, and a mask hides its cards
    are_anothers: bool = False  # some in sight may be another task's or job's


def pinning(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables that show a process just these cards, in this order."""
    if gpus[0].vendor == NVIDIA:
        return {MASK: ",".join(gpu.uuid for gpu in gpus)}
    entries = (gpu.uuid if gpu.uuid.startswith("GPU-") else str(gpu.position) for gpu in gpus)
    # The masks of HIP and OpenCL count among the cards that ROCr's leaves.
    all_left = ",".join(map(str, range(len(gpus))))
    others = dict.fromkeys((HIP_MASK, MASK, "GPU_DEVICE_ORDINAL"), all_left)
    return {ROCR_MASK: ",".join(entries), **others}


def find_nvidia_gpus(mask: str | None, timeout: float) -> Found:
    try:
        ctypes.CDLL(NVML_LIBRARY)
    except OSError:
        return Found(source="there is no NVIDIA library")
    if mask is not None and not re.match(r"\s*(\+?\d|GPU-|MIG-)", mask):
        return _hidden_by(mask)
    return usable_gpus(_survey(timeout), mask)


def _hidden_by(mask: str | None) -> Found:
    return Found(source=f"{MASK}={mask!r} hides every GPU", all_hidden=True)


def _survey(timeout: float) -> dict[str, Any]:
    pipe = subprocess.PIPE
    # With our path in the place of `site`, whose hooks take 20 ms where RAPIDS is installed.
    environ = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-S", str(NVML_SCRIPT)]
    probe = subprocess.Popen(command, env=environ, stdout=pipe, stderr=pipe, text=True)
    try:
        output, errors = probe.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        probe.kill()  # and no wait: a process stuck in the driver may never end
        return {"broken": f"NVML hangs: no answer in {timeout:g} s"}
    if probe.returncode:
        return {"broken": (errors.splitlines() or [f"NVML crashed ({probe.returncode})"])[-1]}
    return dict(json.loads(output.splitlines()[-1]))


def usable_gpus(survey: Mapping[str, Any], mask: str | None) -> Found:
    if "broken" in survey:
        raise GpuUnusable(
            f"the NVIDIA driver is broken ({survey['broken']}); "
            "check nvidia-smi on this host, or pass --gpus off"
        )
    cards = survey["cards"]
    if not cards:
        return Found(source=f"NVML says: {survey.get('absent', 'no card')}")
    devices = [part.get("uuid") for card in cards for part in card.get("slices", [card])]
    gpus: list[Gpu] = []
    warnings = []
    for label, card in _visible(cards, mask):
        if "error" in card:
            warnings.append(f"skipping GPU {label}: {card['error']}")
            continue
        whole = Gpu(
            card["uuid"], card["name"], card["memory"], card["capability"], tuple(card["cpus"])
        )
        parts = card.get("slices", [card])
        for part in parts:
            at = devices.index(part["uuid"])
            gpus.append(whole._replace(uuid=part["uuid"], memory=part["memory"], position=at))
        if not parts:
            warnings.append(f"skipping GPU {label}: MIG is on, and it has no slices")
    if warnings and not gpus:
        causes = "; ".join(warning.removeprefix("skipping ") for warning in warnings)
        raise GpuUnusable(f"no GPU is usable ({causes}); check nvidia-smi, or pass --gpus off")
    if not gpus or len(set(gpus)) < len(gpus):  # to CUDA a repeat voids the whole list
        return _hidden_by(mask)
    source = "NVML" if mask is None else f"NVML and {MASK}"
    all_answer = all("uuid" in card for card in cards) and all(gpu.memory for gpu in gpus)
    return Found(tuple(gpus), source, tuple(warnings), all_answer)


def _visible(cards: list[Card], mask: str | None) -> list[tuple[str, Card]]:
    """The entries of the mask up to the first invalid one. A slice is a card with one slice."""
    if mask is None:
        return [(str(index), card) for index, card in enumerate(cards)]
    named: dict[str, Card] = {}
    for card in cards:
        if "uuid" in card:
            named[_plain(card["uuid"])] = card
        for part in card.get("slices", ()):
            for name in (part["uuid"], f"MIG-{card['uuid']}/{part['instance']}/{part['compute']}"):
                named[_plain(name)] = {**card, "slices": [part]}
    silent = next((card for card in cards if "error" in card), None)
    visible: list[tuple[str, Card]] = []
    for entry in map(str.strip, mask.split(",")):
        if index := re.match(r"\+?\d{1,9}", entry):
            matches = cards[int(index[0]) : int(index[0]) + 1]
        elif _plain(entry) in named:
            matches = [named[_plain(entry)]]
        elif entry.startswith(("GPU-", "MIG-")):
            matches = [card for name, card in named.items() if name.startswith(_plain(entry))]
            matches = matches or ([silent] if silent else [])  # a lost card cannot give its UUID
        else:
            matches = []
        if len(matches) != 1:
            break
        # A card that is named once by index and once by UUID is no repeat.
        named_otherwise = (card for other, card in visible if other[0].isalpha() == bool(index))
        if matches[0] not in named_otherwise:
            visible.append((entry, matches[0]))
    return visible


def _plain(uuid: str) -> str:
    return uuid.lower().replace("-", "")
