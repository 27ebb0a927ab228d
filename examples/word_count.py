"""Count the words in a folder of files on a Dask cluster.

    dask-agent run -- python examples/word_count.py [FOLDER]

With no folder it reads the Python standard library's own modules.
"""

import re
import sys
import sysconfig
from collections import Counter
from pathlib import Path

from distributed import Client


def count_words(paths):
    words = Counter()
    for path in paths:
        words.update(re.findall(r"[a-z]{4,}", path.read_text(errors="replace").lower()))
    return words


def add_up(counts):
    return sum(counts, Counter())


if __name__ == "__main__":
    folder = Path(sys.argv[1] if sys.argv[1:] else sysconfig.get_path("stdlib")).absolute()
    files = sorted(path for path in folder.glob("*.*") if path.is_file())
    if not files:
        sys.exit(f"there are no files in {folder}")
    with Client() as client:
        counts = client.map(count_words, [files[i : i + 10] for i in range(0, len(files), 10)])
        words = client.submit(add_up, counts).result()
        print(f"{words.total()} words in {len(files)} files, on {len(client.nthreads())} workers")
    for word, times in words.most_common(5):
        print(f"{times:8} {word}")
