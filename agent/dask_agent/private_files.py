"""Writing a file that holds keys or secrets."""

import os
import tempfile


def write_privately(path: str | os.PathLike[str], content: bytes) -> None:
    """As a new file, so that nobody reads half of it, and an older one's mode does not count."""
    fd, draft = tempfile.mkstemp(dir=os.path.dirname(path))
    try:
        with open(fd, "wb") as file:
            file.write(content)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
