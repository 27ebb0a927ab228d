"""The part that runs in the importing process: serving code, and telling the helper."""

import marshal
import os
from importlib.machinery import SourceFileLoader

from dask_agent.readahead.record import Record, image_path, own_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType


class Importer:
    def __init__(self, name: str) -> None:
        self.path = own_path(name)
        self.record = Record(self.path)
        if not self.record.modules:
            self.record = Record(image_path())
        self.journal: tuple[int, os.stat_result] | None = None  # a pipe to the helper

    def install(self) -> "Importer":
        """Replace a method, not the loader, so that modules look as they always do."""
        usual = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, fullname: str) -> "CodeType | None":
            # A subclass may rewrite what it loads, as typeguard's does.
            if type(loader) is SourceFileLoader and fullname == loader.name:
                self._tell_helper(loader.path)
                if stored := self.record.code(loader.path):
                    code: CodeType = marshal.loads(stored)
                    return code
            return usual(loader, fullname)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        return self

    def start_helper(self, for_other_interpreters: bool) -> None:
        from dask_agent.readahead import helper

        parent = os.getpid()
        try:
            reader, writer = os.pipe()
        except OSError:
            return
        try:
            is_helper = os.fork() == 0
        except (OSError, DeprecationWarning):  # see `processes.fork`, which is slow to import here
            is_helper = False
        if is_helper:
            try:
                helper.main(self.record, self.path, reader, parent, for_other_interpreters)
            finally:
                os._exit(0)
        os.close(reader)
        os.set_blocking(writer, False)
        self.journal = writer, os.fstat(writer)

    def _tell_helper(self, source: str) -> None:
        if not (journal := self.journal):
            return
        fd, pipe = journal
        try:
            # A task may have closed the descriptor, and its number may now be a file's.
            if os.path.samestat(os.fstat(fd), pipe):
                os.write(fd, os.fsencode(source) + b"\0")
        except BlockingIOError:
            pass
        except OSError:  # the helper has ended
            self.journal = None
