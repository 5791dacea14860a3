"""How long a page of the journal takes, with a million rows in it."""

import tempfile
import time
from pathlib import Path

from llama_gateway.telemetry.journal_file import JournalFile, Query
from llama_gateway.telemetry.records import RequestRecord

ROWS, BATCH, APART = 1_000_000, 10_000, 2.5
QUERIES = {
    "The newest": Query(),
    "From the middle": Query(before=ROWS * APART / 2),
    "One client's": Query({"client": "client-3"}),
    "One conversation's": Query({"conversation": "77"}),
    "By id": Query({"id": "123456"}),
    "The slowest of an hour": Query(since=ROWS * APART - 3600, slowest_first=True),
}


def row(base, n):
    names = {"id": str(n), "client": f"client-{n % 7}", "conversation": str(n // 50)}
    return base | names | {"ended": n * APART, "duration": n * 7919 % 1000 / 10, "status": 200}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        journal = JournalFile(Path(folder, "journal.sqlite3"))
        base = RequestRecord("", "/v1/chat/completions").describe()
        for first in range(0, ROWS, BATCH):
            journal.write([row(base, n) for n in range(first, first + BATCH)], {}, oldest=0)
        for name, query in QUERIES.items():
            began = time.perf_counter()
            found = len(journal.read(query))
            print(f"{name}: {found} rows in {1000 * (time.perf_counter() - began):.1f} ms")
