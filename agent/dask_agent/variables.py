"""Giving this process the environment variables of another."""

import os
from collections.abc import Mapping

Changes = dict[str, str | None]  # None for one that is gone


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    return {name: after.get(name) for name, _ in before.items() ^ after.items()}


def apply(changed: Changes) -> None:
    for name, text in changed.items():
        if text is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = text


def replace_with(environ: Mapping[str, str]) -> None:
    apply(changes(os.environ, environ))
