"""Turning a call into a message, and back. A message is `[group, method, args, kwargs]`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

P = TypeVar("P")
Message = list[Any]
Handler = tuple["Group[Any]", object]


class UnknownMessage(Exception):
    pass


class Group(Generic[P]):
    """One of the Protocols in `protocol.py`, as a value."""

    def __init__(self, protocol: type) -> None:
        self.name = protocol.__name__
        self.methods = {name for name in vars(protocol) if not name.startswith("_")}

    def sender(self, send: Callable[[Message], None]) -> P:
        return cast(P, _Proxy(self, send))

    def handled_by(self, handler: P) -> Handler:
        return self, handler


class _Proxy:
    def __init__(self, group: Group[Any], send: Callable[[Message], None]) -> None:
        self._group, self._send = group, send

    def __getattr__(self, method: str) -> Callable[..., None]:
        if method.startswith("_") or method not in self._group.methods:
            raise AttributeError(method)
        return lambda *args, **kwargs: self._send([self._group.name, method, args, kwargs])


def dispatch(message: Message, *handlers: Handler) -> None:
    """Call the method that the message names, on the handler of its group."""
    name, method, args, kwargs = message
    for group, handler in handlers:
        if group.name == name and method in group.methods:
            getattr(handler, method)(*args, **kwargs)
            return
    raise UnknownMessage(f"{name}.{method}")
