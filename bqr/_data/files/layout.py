"""Find the separator and the header in the first rows of a file."""

import csv
import re
from statistics import mode

from bqr._data.files.spellings import is_value

Rows = list[list[str]]

HEAD_ROWS = 200
WHITE_SPACE = " "
# A character that text does not hold, so that each line is one cell.
ONE_COLUMN = "\x1f"
# In order of trust: commas also occur inside the numbers of files that use the others.
_SEPARATORS = ("\t", ";", "|", ",")


def split(lines: list[str], sep: str) -> Rows:
    """Cut lines into cells. A row quoted over several lines stands at the last of them."""
    if sep == WHITE_SPACE:
        lines = [line.replace("\t", " ").strip() for line in lines]
    reader = csv.reader((line + "\n" for line in lines), delimiter=sep, skipinitialspace=True)
    rows = {reader.line_num: [cell.strip() for cell in row] for row in reader}  # noqa: B035
    return [rows.get(number, []) for number in range(1, len(lines) + 1)]


def uncomment_header(lines: list[str]) -> list[str]:
    """Free the names in a comment just above rows of numbers, where numpy.savetxt puts them."""
    at = next((i for i, line in enumerate(lines) if not line.startswith("# ")), 0)
    if at and all(map(is_value, re.split(r"[\s,;]+", lines[at].strip()))):
        return [*lines[: at - 1], lines[at - 1].removeprefix("# "), *lines[at:]]
    return lines


def find_separator(lines: list[str]) -> str:
    """Choose the separator that cuts the most lines, a header among them, to one width."""
    lines = [line for line in lines if line.strip()]

    def support(sep: str) -> int:
        rows = [row for row in split(lines, sep) if row]
        width = mode(map(len, _body(rows)))
        headed = len(rows[0]) > 1 or any(
            len(row) > 1 and not any(map(is_value, row)) for row in rows
        )
        return sum(len(row) == width for row in rows) if width > 1 and headed else 0

    best = max(_SEPARATORS, key=support)
    spaced = [cell for row in _body(split(lines, WHITE_SPACE)) for cell in row]
    within_numbers = all(is_value(cell) and cell == cell.strip(",") for cell in spaced)
    if best == "," and within_numbers and support(WHITE_SPACE) >= support(best):
        best = WHITE_SPACE  # As in 1,5 2,5.
    if support(best):
        return best
    return WHITE_SPACE if support(WHITE_SPACE) else ONE_COLUMN


def find_header(rows: Rows) -> int:
    """Return the position of the column names, passing over titles, comments and notes."""
    filled = [i for i, row in enumerate(rows) if any(row)]
    body = _body([rows[i] for i in filled])
    columns = [[row[j] for row in body if row[j:] and row[j]] for j in range(max(map(len, body)))]
    used = [j for j, cells in enumerate(columns) if 2 * len(cells) > len(body)]
    valued = [j for j in used if 2 * sum(map(is_value, columns[j])) > len(columns[j])]
    # pandas and R leave a first column of row labels unnamed.
    named = used[1:] or used

    header, wide = None, []
    for i in filled:
        row = rows[i] + [""] * len(columns)
        if not all(row[j] for j in named) or row[0].startswith("# "):
            continue
        wide.append(i)
        if all(is_value(row[j]) for j in valued):
            break
        # Of equal, adjacent rows of words the first is taken, so that units never become names.
        follows = header is not None and i - 1 in wide and len(rows[i - 1]) == len(rows[i])
        if not follows and not any(is_value(row[j]) for j in valued):
            header = i
    if header is not None:
        return header
    if wide and not valued:
        return wide[0]
    return next((i for i in filled if sum(map(bool, rows[i])) > 1), filled[0])


def _body(rows: Rows) -> Rows:
    """Take the later half of the rows, which lies below any titles."""
    return rows[-max(1, len(rows) // 2) :]
