"""Reads what can still be read from a damaged journal."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import orjson

# So many rows after a bad place are tried one by one. A page holds only a few.
_SINGLE_STEPS = 500
_LAST_ROW = 2**48


def is_damage(error: Exception) -> bool:
    """Whether an error shows that the file's content is bad, and not that it is locked or full."""
    return type(error) is sqlite3.DatabaseError or isinstance(error, orjson.JSONDecodeError)


def readable_rows(path: Path, table: str) -> Iterator[tuple[Any, ...]]:
    """Yields a table's rows whose last column is sound JSON, stepping over each bad page."""
    query = f"SELECT rowid, * FROM {table} NOT INDEXED WHERE rowid > ? ORDER BY rowid"
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as db:
        db.text_factory = lambda data: data.decode(errors="replace")
        db.execute("PRAGMA writable_schema = ON")  # Or a file that was cut short is not read.
        position = failures = 0
        while position < _LAST_ROW:
            try:
                # One at a time, since a cursor reads ahead and loses the row before a bad page.
                if not (row := db.execute(f"{query} LIMIT 1", [position]).fetchone()):
                    return
            except sqlite3.DatabaseError:
                failures += 1
                position += 2 ** max(failures - _SINGLE_STEPS, 0)
                continue
            position, failures = max(row[0], position + 1), 0
            with suppress(orjson.JSONDecodeError):
                orjson.loads(row[-1])
                yield row[1:]
