"""The names of resources, for workers that offer them and clients that ask."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

# A task takes 1 of a label, so a worker offers more than it could ever use at once.
UNLIMITED = 1e9

_CAPABILITIES = (
    *(3.5, 3.7, 5.0, 5.2, 5.3, 6.0, 6.1, 6.2, 7.0, 7.2, 7.5),
    *(8.0, 8.6, 8.7, 8.9, 9.0, 10.0, 10.1, 10.3, 11.0, 12.0, 12.1),
)
_BRANDS = {"NVIDIA", "TESLA", "GEFORCE", "QUADRO", "GRID", "GPU", "AMD", "INSTINCT", "RADEON"}
_VARIANTS = {"TI", "SUPER", "ADA", "XT", "XTX"}


class Product(NamedTuple):
    """What a GPU's name says, such as `NVIDIA A100-SXM4-40GB`."""

    model: str  # GPU_A100
    form: str | None  # GPU_SXM
    memory: int | None  # in decimal gigabytes, since a card has less than its name in binary ones
    is_one_model: bool  # and nothing in the name is left unread that could tell two cards apart


def _words(text: str) -> list[str]:
    return re.findall(r"[A-Z0-9]+", text.upper())


def label(name: str, text: str) -> str:
    """`site`, `lab-2` -> `SITE_LAB_2`."""
    spelled = "".join(char if char.isascii() else f"U{ord(char):X}" for char in f"{name} {text}")
    return parse_product(text).model if name.upper() == "GPU" else "_".join(_words(spelled))


def describe(resources: Iterable[tuple[str, float]]) -> str:
    return " ".join(name if n == UNLIMITED else f"{name}={n:.15g}" for name, n in resources)


def amount(value: object) -> float | None:
    """The value as a number, or None if it is text."""
    try:
        number = float(str(value))
    except ValueError:
        return None
    return None if math.isnan(number) else number


def parse_product(name: str) -> Product:
    """The model ends at its number, or at a variant of it."""
    name = re.sub(r"([RG]T?X)(?=A?\d)", r"\1 ", name.upper())
    size = re.search(r"(?<![A-Z0-9.])(\d{1,4}) ?G(?:I?B)?(?![A-Z0-9.])", name)
    words = _words(name.replace(size[0], " ") if size else name)
    words = [word for word in words if word not in _BRANDS]
    numbered = (index for index, word in enumerate(words) if any(map(str.isdigit, word)))
    end = next(numbered, len(words)) + 1
    model = [*words[:end], *(word for word in words[end:] if word in _VARIANTS)]
    form = re.search(r"SXM|PCIE|NVL", " ".join(words[end:]))
    # A Grace Hopper is named for its CPU's memory.
    names_host_memory = "GH200" in model and size and size[1] in ("120", "240", "480")
    has_a_name = any(not word.isdigit() for word in model)
    is_board_number = re.search(r"\bPG\d+-\d+$", name)
    rest = [] if is_board_number else words[end:]
    # A form, a kind of memory or a virtual GPU's profile (A10-24Q).
    is_all_read = all(re.fullmatch(r"[A-Z]+|SXM\d|HBM\d\w?|\d+[ABCQ]", word) for word in rest)
    return Product(
        model="_".join(["GPU", *model]),
        form=f"GPU_{form[0]}" if form else None,
        memory=int(size[1]) * 10**9 if size and not names_host_memory else None,
        is_one_model=has_a_name and is_all_read and "OR" not in words,
    )


def capabilities_offered(capability: float) -> list[str]:
    """A label for every level up to this one, so that "at least" is a plain match."""
    levels = sorted({level for level in _CAPABILITIES if level <= capability} | {capability})
    return [_capability(level) for level in levels]


def capability_needed(minimum: float) -> str:
    return _capability(next((level for level in _CAPABILITIES if level >= minimum), minimum))


def _capability(level: float) -> str:
    return f"GPU_CC_{level:.1f}".replace(".", "_")
