"""What a sheet hides and merges. openpyxl tells that only of a sheet that it holds whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self
from xml.parsers import expat

_TRUE = ("1", "true")


@dataclass
class SheetLayout:
    """Rows and columns count from 1."""

    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)
    # By its first row, each merged cell's first column and last row.
    merged: dict[int, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    _row: int = 0

    @classmethod
    def of(cls, sheet: Any) -> Self:
        layout, parser = cls(), expat.ParserCreate(namespace_separator=" ")
        parser.StartElementHandler = layout._note
        with sheet.parent._archive.open(sheet._worksheet_path) as source:
            parser.ParseFile(source)
        return layout

    def _note(self, tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith(" row"):
            self._row = int(attributes.get("r") or self._row + 1)
            if attributes.get("hidden") in _TRUE:
                self.hidden_rows.add(self._row)
        elif tag.endswith(" col") and attributes.get("hidden") in _TRUE:
            self.hidden_columns.append(range(int(attributes["min"]), int(attributes["max"]) + 1))
        elif tag.endswith(" mergeCell"):
            from openpyxl.utils.cell import range_boundaries

            column, first, _, last = range_boundaries(attributes["ref"])
            self.merged[first].append((column, last))

    def filled(
        self, rows: Iterable[tuple[int, tuple[Any, ...]]]
    ) -> Iterator[tuple[int, list[Any]]]:
        """A merged cell is in each of its rows, under its first column."""
        above: dict[int, tuple[Any, int]] = {}  # by column, a cell and its last row
        for number, stored in rows:
            cells = list(stored)
            above = {column: each for column, each in above.items() if each[1] >= number}
            for column, (cell, _) in above.items():
                cells += [None] * (column - len(cells))
                cells[column - 1] = cell
            for column, last in self.merged.get(number, ()):
                if column <= len(cells):
                    above[column] = cells[column - 1], last
            yield number, cells
