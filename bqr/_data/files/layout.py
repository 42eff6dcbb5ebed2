"""Find the separator, the column names and the rows of data among a file's titles and notes."""

import csv
import re
from itertools import takewhile
from statistics import mode

from bqr._data.files.options import WHITE_SPACE, Options
from bqr._data.files.spellings import (
    COMMENT,
    MISSING,
    are_units,
    is_entry,
    is_gap,
    is_unread,
    is_value,
    plain,
)
from bqr._errors import listing, warn

Rows = list[list[str]]

HEAD_ROWS = 1000
SAMPLE_ROWS = 100
# A character that text does not hold, so that each line is one cell.
ONE_COLUMN = "\x1f"
# In order of trust: commas also occur inside the numbers of files that use the others.
_SEPARATORS = ("\t", ";", "|", ",")
_FORMAT = re.compile(r"\d+[sdn]")  # The USGS gives each column's width and type, as in 14n.
_RULE = re.compile(r"[-=_+|:#]{3,}")
_PROSE = re.compile(r" (the|of|is|are|for|by|with|and|from) |[,:] |\w{3}\.$")
_CALENDAR = {"date", "datetime", "time", "day", "year"}
_MOST_COLUMNS_IN_A_TITLE = 2


def split(lines: list[str], sep: str) -> Rows:
    """Cut lines into cells. A row quoted over several lines stands at the last of them."""
    lines = [
        line.replace('"', "") if line.count('"') % 2 and re.match(COMMENT, line) else line
        for line in lines
    ]
    if sep == WHITE_SPACE:
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=sep, skipinitialspace=True)
    rows = {reader.line_num: [cell.strip() for cell in row] for row in reader}  # noqa: B035
    return [rows.get(number, []) for number in range(1, len(lines) + 1)]


def find_separator(lines: list[str]) -> str:
    """Choose the separator that cuts the most lines, a header among them, to one width."""
    comments = _comments(lines)
    lines = [line for i, line in enumerate(lines) if line.strip() and i not in comments] or lines

    def is_cut(row: list[str], sep: str) -> bool:
        """Under a title, 2024-01-31,5 is two cells. Under a name, 1,5 is one number."""
        return not any(map(is_value, row)) or not any(map(is_entry, sep.join(row).split()))

    def support(sep: str) -> int:
        rows = [row for row in split(lines, sep) if row]
        width = mode(map(len, _sample(rows)))
        headed = len(rows[0]) > 1 or any(len(row) > 1 and is_cut(row, sep) for row in rows)
        return sum(len(row) == width for row in rows) if width > 1 and headed else 0

    best = max(_SEPARATORS, key=support)
    spaced = [cell for row in _sample(split(lines, WHITE_SPACE)) for cell in row]
    within_numbers = all(is_entry(cell) and cell == cell.strip(",") for cell in spaced)
    if best == "," and within_numbers and support(WHITE_SPACE) >= support(best):
        best = WHITE_SPACE  # As in 1,5 2,5.
    cut = [cell for row in _sample(split(lines, best)) for cell in row]
    if 2 * sum(map(is_entry, spaced)) > len(spaced) and not any(map(is_entry, cut)):
        best = WHITE_SPACE  # The commas are those of the sentences above the table.
    if support(best):
        return best
    return WHITE_SPACE if support(WHITE_SPACE) else ONE_COLUMN


class Layout:
    """The column names in the first rows of a table, and the position of its first row of data.

    `valued` lists the columns that hold numbers or dates. `skipped` lines stand above `rows`.
    """

    def __init__(self, rows: Rows, skipped: int, options: Options, *, spaced: bool = False) -> None:
        self._rows, self._skipped, self._spaced = rows, skipped, spaced
        self._text, self._missing = options.text, set(map(plain, options.missing))
        self._comments = _comments([row[0] if row else "" for row in rows])
        self._filled = [i for i, row in enumerate(rows) if any(row) and i not in self._comments]
        if not self._filled:
            raise ValueError(
                "The file is empty, apart from comments and separators. Check that it is the "
                "right one."
            )
        self._body = body = _sample([rows[i] for i in self._filled])
        self._width = mode(map(len, body))
        self._columns = [
            [cell for row in body if (cell := _cell(row, j))] for j in range(max(map(len, body)))
        ]
        self._used = [j for j, cells in enumerate(self._columns) if 2 * len(cells) > len(body)]
        self.valued = [j for j in self._used if _mostly_entries(self._columns[j])]

        pinned = options.skip_rows is not None
        at = self._filled[0] if pinned else self._find_header()
        if options.names is not None:
            self.names, self.start = options.names, self._first_data(at if pinned else None)
            if not max(self._used, default=0) < len(self.names) <= len(self._columns):
                raise ValueError(
                    f"names= has {len(self.names)} names, and the rows have {self._width} values. "
                    "Name every column, and choose among them with columns=."
                )
            return
        numeric = bool(self.valued) and not self._words(rows[at])
        self.start = self._first_data(None)
        apart = len(rows[at]) != self._width or any(at < i < self.start for i in self._filled)
        if (numeric or (apart and not pinned)) and (names := self._commented_names()):
            self.names = names
            return
        if not pinned and self._is_data(rows[at]):
            raise ValueError(
                f"Found no column names: line {skipped + at + 1} holds {listing(rows[at])}. Give "
                f"them with names=, or pass skip_rows={skipped + at} if these are the names."
            )
        self.names, self.start = rows[at], self._below_units(at)

    def count_notes(self, last: Rows) -> int:
        """Count the rows that end a table with notes, such as its source, and warn of them."""
        valued = [j for j in self.valued if _cell(self.names, j) not in self._text]
        if not valued:
            return 0

        def is_note(row: list[str]) -> bool:
            first, words = _cell(row, valued[0]), self._words(row)
            if self._spaced and len(row) != len(self.names):
                return not (is_entry(row[0]) or is_entry(first) or is_unread(first))
            if not words or any(map(is_unread, words)):
                return False
            sentence = " " in first and first in words and valued[0] == self._used[0]
            alone = sum(map(bool, row)) == 1 < len(self.names)
            return sentence or (not self._entries(row) and (alone or len(words) > 1))

        notes = list(takewhile(lambda row: not any(row) or is_note(row), reversed(last)))
        said = [" ".join(row).strip() for row in reversed(notes) if any(row)]
        if said := [note for note in said if not re.match(COMMENT, note)]:
            warn(f"The notes below the table are left out: {listing(said)}.")
        return len(notes)

    def _entries(self, row: list[str]) -> list[str]:
        """List the row's numbers and dates, in the columns that hold such."""
        return [cell for j in self.valued if is_entry(cell := _cell(row, j))]

    def _words(self, row: list[str]) -> list[str]:
        """List what stands in those columns and is neither a value nor a gap."""
        cells = (_cell(row, j) for j in self.valued)
        return [c for c in cells if not (is_entry(c) or is_gap(c) or plain(c) in self._missing)]

    def _recurs(self, row: list[str]) -> bool:
        """Tell whether a word of the row is found further down its column, as no name is."""
        return any(
            cell == _cell(other, j) and not is_entry(cell) and not is_gap(cell)
            for other in self._body
            if other is not row
            for j, cell in enumerate(row)
        )

    def _is_data(self, row: list[str]) -> bool:
        """Tell a row of data from one of names, of which some may be years."""
        if all(is_value(cell) for cell in row if cell):
            return True
        entries = self._entries(row)
        measured = any(re.search(r"\d[.,]\d", cell) for cell in entries) and not self._words(row)
        return measured or (bool(entries) and self._recurs(row))

    def _find_header(self) -> int:
        """Return the position of the column names, passing over titles and notes."""
        rows = self._rows
        # pandas and R leave a first column of row labels unnamed.
        named = self._used[1:] or self._used
        header, wide = None, []
        for i in self._filled:
            row = rows[i]
            if not all(_cell(row, j) for j in named) or _is_rule(row):
                continue
            wide.append(i)
            if not self._words(row) and (self._entries(row) or not self.valued):
                break
            # Of equal, adjacent rows of words the first is taken, so that units never become names.
            above = rows[i - 1]
            follows = header is not None and i - 1 in wide and len(above) in (len(row), self._width)
            titled = not follows or (self._is_title(above, row) and not are_units(self._words(row)))
            if titled and not any(is_value(_cell(row, j)) for j in self.valued):
                header = i
        if header is not None:
            return header
        # Names that are years, as the World Bank's are, look like data but for their place.
        if wide and (not self.valued or (wide[0] > 0 and not any(rows[wide[0] - 1]))):
            return wide[0]
        return next((i for i in self._filled if sum(map(bool, rows[i])) > 1), self._filled[0])

    def _is_title(self, above: list[str], row: list[str]) -> bool:
        """Tell whether the upper of two equal rows of words is a title, and the lower the names."""
        dated = [bool(_CALENDAR & set(map(plain, cells))) for cells in (above, row)]
        return dated == [False, True] or (self._spaced and bool(_PROSE.search(" ".join(above))))

    def _is_heading(self, row: list[str]) -> bool:
        """Tell whether the row has words where values belong, and no sign of being data."""
        if self.valued and _is_rule(row):
            return True
        words = self._words(row)
        return bool(words) and not (
            self._entries(row) or any(map(is_unread, words)) or self._recurs(row)
        )

    def _first_data(self, pinned: int | None) -> int:
        """Find the first row of data without the help of a row of names."""
        if pinned is not None and not self._is_heading(self._rows[pinned]):
            return pinned
        rows = [self._rows[i] for i in self._filled]
        at = next((k for k, r in enumerate(rows) if self._entries(r) and not self._words(r)), 0)
        while at and len(rows[at - 1]) == len(rows[at]) and not self._is_heading(rows[at - 1]):
            at -= 1
        return self._filled[at]

    def _commented_names(self) -> list[str] | None:
        """Read names from the last comment above the data, where numpy.savetxt puts them."""
        above = [i for i in range(self.start) if re.search(r"\w", "".join(self._rows[i]))]
        names = None
        for i in takewhile(self._comments.__contains__, reversed(above)):
            row = [re.sub(r"^#\s+", "", self._rows[i][0]), *self._rows[i][1:]]
            row = row[1:] if self._spaced and row[0] == "#" else row
            if not max(self._used, default=0) < len(row) <= len(self._columns):
                break
            if self._spaced and _PROSE.search(" ".join(row)):
                break
            # Where units stand behind a # too, it is no part of the first name.
            names = [row[0].removeprefix("#"), *row[1:]] if names else row
            if max(map(len, row)) == 1 or not are_units([cell.lstrip("#") for cell in row]):
                break
        return names

    def _below_units(self, header: int) -> int:
        """Pass over the rows of units or formats under the names."""
        start = header + 1
        for i in self._filled[self._filled.index(header) + 1 : -1]:
            row = self._rows[i]
            # With one column, a title above a name looks the same as a name above a unit.
            if not self._is_heading(row) or (self._width == 1 and row[0].isalpha()):
                break
            words, sparse = self._words(row), not all(_cell(row, j) for j in self.valued)
            if not (sparse or are_units(words) or _is_rule(row)):
                if self._spaced or len(words) <= _MOST_COLUMNS_IN_A_TITLE:
                    break
                warn(
                    f"Line {self._skipped + i + 1} is left out as units: {listing(words)}. If it "
                    f"holds the column names, pass skip_rows={self._skipped + i}."
                )
            start = i + 1
        return start


def _comments(lines: list[str]) -> set[int]:
    """Find the comments. Below the top a space must follow the #, since #a7 may be a label."""
    top = sum(1 for _ in takewhile(lambda line: not line or re.match(COMMENT, line), lines))
    return {i for i, line in enumerate(lines) if re.match("#" if i < top else r"#(\s|$)", line)}


def _sample(rows: Rows) -> Rows:
    """Take late rows that hold values, which lie below any titles and above any notes."""
    found = []
    for row in reversed(rows):
        cells = _stated(row)
        if 3 * sum(map(is_entry, cells)) >= len(cells) > 0:
            found.append(row)
        if len(found) == 2 * SAMPLE_ROWS:
            break
    enough = len(found) > 1 and (len(found) > 2 or len(rows) < 10)
    rows = found if enough else rows[::-1][: 2 * SAMPLE_ROWS]
    return rows[: max(1, len(rows) // 2)][::-1]


def _stated(cells: list[str]) -> list[str]:
    """Leave out NA and the like, which stand among labels as well as among numbers."""
    return [cell for cell in cells if cell.lower() not in MISSING]


def _mostly_entries(cells: list[str]) -> bool:
    cells = _stated(cells)
    return not cells or 2 * sum(map(is_entry, cells)) > len(cells)


def _cell(row: list[str], j: int) -> str:
    return row[j] if j < len(row) else ""


def _is_rule(row: list[str]) -> bool:
    """Tell a ruled line, a row of formats, or a dash for each column that has no unit."""
    if len(row) > 1 and all(map(_FORMAT.fullmatch, row)):
        return True
    return all(_RULE.fullmatch(cell) or (cell == "-" and len(row) > 1) for cell in row if cell)
