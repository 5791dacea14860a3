"""Tables for the terminal. No cell is ever cut short, however narrow it is."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table

from llama_gateway.terminal import printable


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Prints rows under the keys of the first."""
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(rows[0] if rows else ()):
        table.add_column(name, justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(_cell, row.values()))
    Console(width=400, markup=False, highlight=False).print(table)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if isinstance(value, float) else printable(str(value))
