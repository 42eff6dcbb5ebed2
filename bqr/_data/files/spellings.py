"""How numbers, dates and missing values are written.

Patterns apply to lower-case text, and keep to the syntax that `re` and Arrow's RE2 share.
"""

import re
import unicodedata

MISSING = frozenset(
    ["", "na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "#n/a", "#na"]
    + [f"#{error}" for error in ["div/0!", "value!", "ref!", "num!", "null!", "name?"]]
)
# Among labels these may be labels themselves, such as the treatment "none".
MISSING_VALUE = frozenset(["none", "nil", "missing", "-", "--", "---", "—", ".", "..", "?", "\\n"])
# Not the start of a label such as #7, of a column named #, or of a spreadsheet's #N/A.
COMMENT = r"[ \t]*#(?![\d,;]|N/?A\b|[A-Z/0]+[!?])"


def _number(mark: str, grouped: str) -> str:
    whole = rf"(?:\d+|{grouped}|[1-9]\d{{0,2}}(?:[ '’]\d{{3}})+)"
    return rf"[+-]?(?:(?:{whole}(?:{mark}\d*)?|{mark}\d+)(?:e[+-]?\d+)?|inf|infinity)"


# By decimal mark. The other mark may group thousands, also in the Indian way (1,23,456).
NUMBER = {
    ".": _number(r"\.", r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3}"),
    ",": _number(",", r"[1-9]\d{0,2}(?:\.\d{3})+"),
}
AMOUNT = r"[-+($€£¥₹ ]*\d[\d.,' ]*[-)%$€£¥₹ ]*|[+-]?inf"
ANY_NUMBER = f"(?:{NUMBER['.']}|{NUMBER[',']})"
BELOW, ABOVE = "(?:<=?|≤) *", "(?:>=?|≥) *"
LIMIT = f"(?:{BELOW}|{ABOVE}){ANY_NUMBER}"
UNSTATED_LIMIT = r"[<>≤≥].*|n\.?d\.?|b[dq]l|b?lo[dq]|tntc|no[nt][- ]?detect.*|below .*"
# A footnote's sign, or a quality code such as E or (p).
SIGN = r"[*#†‡]+"
FLAG = rf"{SIGN}|[a-z]|\([a-z]\)|\[[a-z]\]"
MEASUREMENT = r"[^\w]*\d[\d.,:' ]*[^\d]*"

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = r"\d\d?(?:st|nd|rd|th)?"
YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?|[12]\d{3}[-/]\d\d"
YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d)"
MONTH_YEAR = r"(\d\d?)[-/]([12]\d{3})"
MONTH_NAMED = (
    rf"(?:[a-z]+,? )?(?:{_DAY}[-/. ]*{_MONTH}[-/., ]*|{_MONTH}[-/. ]+{_DAY}[-/, ]+)(?:\d{{4}}|\d\d)"
    rf"|{_MONTH}[-/., ]+\d{{4}}|\d{{4}}[-/ ]{_MONTH}(?:[-/ ]\d\d?)?"
)
DATE = f"(?:{YEAR_FIRST}|{YEAR_LAST}|{MONTH_YEAR}|{MONTH_NAMED})"
CLOCK = r"[t ,]+\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
ZONE = r" ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)"
DURATION = r"(?:-?\d+ days?,? \+?)?\d+:\d\d:\d\d(?:\.\d+)?|-?\d+ days?"

_VALUE = re.compile(f"{ANY_NUMBER}|{DATE}(?:{CLOCK}.*)?|{DURATION}|true|false")
_DIGITS = re.compile(r"-?[0-9]+(\.[0-9]*)?")  # The commonest value, and quick to check.
_QUALIFIED = re.compile(f"{LIMIT}|{ANY_NUMBER} ?{SIGN}")
_UNREAD = re.compile(rf"{UNSTATED_LIMIT}|{ANY_NUMBER} ?\D{{1,3}}|(?:{FLAG}) ?\d+[.,]\d+")
_LONGEST_UNIT = 60
_UNIT = re.compile(
    r"[(\[].*[)\]]|\S*[°%‰$€£^]\S*( \w+)?|\w{1,6}(/\w{1,6})+|.*[a-z]-[123]"
    r"|[ymdh]+[-/:.][-/:.ymdhs ]+"
    r"|[kcdmμun]?(m[23]?|g|l|s|mol)|[hkm]?(pa|bar|wh?|j|v|hz)|[cfkh]|deg(rees?)?([ _]?\w+)?"
    r"|pp[mbt]v?|persons|(second|minute|hour|day|week|month|year)s"
    r"|(met(er|re)|gram|tonne|ton|volt|knot|unit|cumec)s"
    r"|sec|min|hrs?|yrs?|utc|gmt|in|inches|ft|feet|lbs?|cfs|mph|kts?|mb|mmhg|psu|ntu|ha"
    r"|percent|celsius|fahrenheit|kelvin|usd|eur|gbp|(thousand|million)s?"
    r"|numeric|float|double|integer"
)


def plain(cell: str) -> str:
    """Fold letter case, wide characters, odd spaces and typographic minus signs."""
    folded = unicodedata.normalize("NFKC", cell)
    return folded.replace("−", "-").replace("–", "-").strip().lower()


def is_value(cell: str) -> bool:
    """Tell a number, date or gap from a word that could name a column."""
    cell = plain(cell)
    return bool(cell) and (cell in MISSING or bool(_VALUE.fullmatch(cell)))


def is_entry(cell: str) -> bool:
    """Tell a value, also one written as 12.5* or <0.5, from a word."""
    return bool(_DIGITS.fullmatch(cell) or is_value(cell) or _QUALIFIED.fullmatch(plain(cell)))


def is_unread(cell: str) -> bool:
    """Tell a measurement that needs an option, such as 12.5E or ND, from a note."""
    return bool(_UNREAD.fullmatch(plain(cell)))


def is_gap(cell: str) -> bool:
    """Tell whether the cell is empty or, among values, means a gap."""
    return not cell.strip("*") or plain(cell) in MISSING_VALUE


def are_units(cells: list[str]) -> bool:
    """Tell a row of common units from one of names, of which some may be m or mm."""
    units = [cell for cell in cells if len(cell) <= _LONGEST_UNIT and _UNIT.fullmatch(plain(cell))]
    return len(units) == len(cells) or (2 * len(units) >= len(cells) and max(map(len, units)) > 1)


def decimal_marks(cell: str) -> set[str]:
    """Return the decimal marks under which the cell is a number: both, for 12 or 1,234."""
    return {mark for mark, pattern in NUMBER.items() if re.fullmatch(pattern, plain(cell))}
