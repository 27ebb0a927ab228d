"""Tasks that ask for resources which no worker has."""

from collections.abc import Callable
from typing import Any

from tornado.ioloop import PeriodicCallback

from dask_agent.compat import server
from dask_agent.compat.scheduler import client_warning
from dask_agent.log import one_line
from dask_agent.plan import labels

_BETWEEN_LOOKS = 2000  # milliseconds; a request is reported when it has been seen twice
_MOST_SHOWN = 5

Resources = frozenset[tuple[str, float]]


class Unrunnable:
    """Warns the clients once of each such request. Once `is_final` is set, its tasks fail."""

    def __init__(self, scheduler: Any, log: Callable[[str], None]) -> None:
        self.scheduler, self.log = scheduler, log
        self.is_final = False  # no further kind of worker will come
        self._seen: set[Resources] = set()
        self._told: set[Resources] = set()
        # Of every worker that there has been, since one that has died may be back.
        self._offers: set[Resources] = set()
        server.on_worker_added(scheduler, lambda offer: self._offers.add(frozenset(offer.items())))
        scheduler.periodic_callbacks["dask-agent"] = PeriodicCallback(self._look, _BETWEEN_LOOKS)
        scheduler.periodic_callbacks["dask-agent"].start()

    def _look(self) -> None:
        waiting = server.waiting_for_resources(self.scheduler) if self._offers else {}
        if waiting:
            self._offers.update(frozenset(one.items()) for one in server.offers(self.scheduler))
        hopeless = {asked: keys for asked, keys in waiting.items() if not self._is_offered(asked)}
        for asked in hopeless.keys() & self._seen:
            offers = sorted(map(_describe, self._offers))[:_MOST_SHOWN]
            text = one_line(
                f"no worker can run {hopeless[asked][0]}, which asks for {_describe(asked)}. "
                f"On offer: {'; or '.join(offers)}"
            )
            if asked not in self._told:
                self._told.add(asked)
                self.log(text)
                self.scheduler.log_event("warn", client_warning(text))
            if self.is_final:
                server.fail_for_want_of_a_worker(self.scheduler, hopeless[asked], text)
        self._seen = set(hopeless)

    def _is_offered(self, asked: Resources) -> bool:
        offers = map(dict, self._offers)
        return any(all(offer.get(name, -1) >= need for name, need in asked) for offer in offers)


def _describe(resources: Resources) -> str:
    return labels.describe(sorted(resources)) or "nothing"
