"""Whether text holds labels, dates, or numbers that were never converted."""

import datetime
import re

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]|$)")
_ISO_MONTH = re.compile(r"[12]\d{3}-\d\d")
_ANY_DATE = re.compile(
    r"""(?: \d{4} ([-/.]) \d\d? \1 \d\d?
          | \d\d? ([-/.]) \d\d? \2 \d{4}
          | \d\d? / \d\d? / \d\d
          | [0-3]\d ([-.]) [0-3]\d \3 \d\d
          | (?: 0\d | 1[0-2] ) / [12]\d{3} | [12]\d{3} / (?: 0\d | 1[0-2] )
          | \d{8} (?= T\d ) | [12]\d{3} -W [0-5]\d
        ) (?: [T,\s] .* )?""",
    re.VERBOSE,
)
_CLOCK = re.compile(r"(?:-?\d+ days?,? \+?)?\d+:[0-5]\d(?::[0-5]\d)?(?:\.\d+)?")
_NUMBER = re.compile(
    r"""[\s(+\-−$€£¥]*
        (?! 0\d+ (?! [\d.] ) )  # only codes are padded with zeros
        (?: \d+ (?: [.,]\d* )? | [.,]\d+ | inf
          | \d{1,3} (?: ,\d\d )* (?: [.,'’_\s]\d{3} )+ (?: [.,]\d+ )?  # in thousands
        ) (?: e[+-]?\d+ )? [\s)%$€£¥]*""",
    re.VERBOSE | re.IGNORECASE,
)
_UNIT = re.compile(r"(?<=\d)\s*[^\W\d]+(?:/\w+)?$|(?<=\d)\s*°[CF]?$")
_CODE = re.compile(r"[A-Za-z]?\d+[A-Za-z]?")  # "007", "207a", "c168"
_GAP = re.compile(r"[-–—?.*]*|[#<]?n/?a>?|nan|nat|null|none|missing|unknown|\\n", re.IGNORECASE)
_MANY_NUMBERS = 20  # grades, floors and playing cards are fewer


def parse_date(text: str, *, or_month: bool = False) -> datetime.datetime | None:
    """An ISO 8601 date, with or without a time and an offset, or None for any other text."""
    text = text.strip()
    if or_month and _ISO_MONTH.fullmatch(text):
        text += "-01"
    try:
        # The pattern keeps out "20240131", which could as well be a number.
        return datetime.datetime.fromisoformat(text) if _ISO_DATE.match(text) else None
    except ValueError:
        return None


def has_digits(text: str) -> bool:
    return any(map(str.isdigit, text))


def are_seasons(values: list[object]) -> bool:
    """Whether these are spans such as "2008-09" and "2009-10", which could pass for months."""
    spans = [text for value in values if _ISO_MONTH.fullmatch(text := str(value).strip())]
    return len(spans) > 1 and all(int(span[5:]) == (int(span[:4]) + 1) % 100 for span in spans)


def is_gap(text: str) -> bool:
    """Whether this is one of the ways in which files write a missing value."""
    return bool(_GAP.fullmatch(text.strip()))


def _are_quantities(numbers: list[str], others: list[str]) -> bool:
    """Whether `others` are strays among `numbers`, rather than all being labels."""
    if not others:
        return bool(numbers)
    if sum(not text.isdigit() for text in numbers) > len(others):  # fractions, money or dates
        return True
    codes = sum(bool(_CODE.fullmatch(text)) for text in others)
    are_codes = codes > max(len(others) / 2, 1, len(numbers) / 100)  # and not just typing errors
    return len(numbers) >= max(_MANY_NUMBERS, 3 * len(others)) and not are_codes


def require_labels(name: str, values: list[object]) -> None:
    """Refuse quantities as text: as categories they lose their order, and new ones are missing."""
    numbers: list[str] = []
    others: list[str] = []
    gaps: list[str] = []
    for text in (str(value).strip() for value in values):
        is_number = _NUMBER.fullmatch(text) or _ANY_DATE.fullmatch(text)
        (numbers if is_number else gaps if is_gap(text) else others).append(text)
    clocks = [text for text in others if _CLOCK.fullmatch(text)]
    if not numbers and len(clocks) > 0.9 * len(others):  # among others, "6:10" may be a verse
        numbers, others = clocks, [text for text in others if not _CLOCK.fullmatch(text)]
    measures = [text for text in others if _NUMBER.fullmatch(_UNIT.sub("", text))]
    units = {unit.group().strip() for text in measures if (unit := _UNIT.search(text))}
    if not numbers and len(units) == 1 and len(measures) >= _MANY_NUMBERS:
        numbers, others = measures, sorted(set(others) - set(measures))
    if not _are_quantities(numbers, others):
        return
    if _ANY_DATE.fullmatch(numbers[0]):
        what, mend = "dates", "Convert it to dates, or write them all as YYYY-MM-DD"
        others += [text for text in numbers if not parse_date(text) and parse_date(numbers[0])]
    else:
        what, mend = "times" if ":" in numbers[0] else "numbers", "Convert it to numbers"
        others += gaps
    raise ValueError(
        f"Column {name!r} is text that looks like {what}, such as {numbers[0]!r}"
        f"{f' (but also holds {others[0]!r})' if others else ''}. {mend}, "
        "or name it in `categorical=` if its values are only labels."
    )
