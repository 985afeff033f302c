"""Reading a final answer as people write it, and comparing two. math_verify decides on mathematical equality."""

import re
import threading
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache

TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
BETWEEN_BOXES = re.compile(r"[\s$]*(?:,|and|or|,\s*and|\\text\{\s*(?:and|or)\s*\})[\s$]*")
DELIMITED = re.compile(r"(?s)\$\$([^$]+)\$\$|\$([^$]+)\$|\\\((.+)\\\)|\\\[(.+)\\\]")
HAS_DELIMITERS = re.compile(r"(?s)(?<!\\)\$.*[^\\]\$|\\\(|\\\[")
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}")
PROSE = re.compile(r"(?<![\\a-zA-Z])(?!and|or)[a-zA-Z]{2,}:? (?!and|or)[a-zA-Z]{2,}|^[A-Z][a-z]{2,}:")
WORDS_ALONE = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")
CHOICE = re.compile(r"(?s)\(?([A-J])(?:\)|[.:])\s+\S.*")  # a letter, and then what that choice says
QUANTITY = re.compile(r"(.*[\d})]|.*\\pi)(\s*)([a-zA-Z]+(?:[ /][a-zA-Z]+)*)(?:\^\{?([23])\}?|([²³]))?")
EXPONENT_FORM = re.compile(r"[+-]?\d+(?:\.\d+)?[eE][+-]?\d{1,3}")
SYMBOLS = {"\u2212": "-", "\u00d7": r"\times ", "π": r"\pi ", "∞": r"\infty ", "°": r"^\circ", "\u222a": r"\cup "}
UNITS = {
    "mm": "millimeter millimetre", "cm": "centimeter centimetre", "m": "meter metre", "km": "kilometer kilometre",
    "in": "inch inches", "ft": "foot feet", "yd": "yard", "mi": "mile", "mg": "milligram", "g": "gram",
    "kg": "kilogram", "lb": "pound", "oz": "ounce", "ml": "milliliter millilitre", "l": "liter litre",
    "s": "sec second", "min": "minute", "h": "hr hour", "day": "", "week": "", "month": "", "year": "",
    "dollar": "usd", "cent": "",
}  # fmt: skip
UNIT_NAMES = {name: unit for unit, names in UNITS.items() for name in (unit, *names.split())}
NOT_UNITS = {"pi", "and", "or", "thousand", "million", "billion", "trillion", "percent"}
MAX_WORDS = 3  # of a solution that is a word or a name


@dataclass(frozen=True)
class Answer:
    words: str | None = None  # if it is a letter, a word or a name
    values: tuple[object, ...] = ()  # as math_verify parsed it
    unit: str | None = None


def is_right(given: str | None, solution: object) -> float | None:
    """Return 1 or 0, or None if the solution cannot be read, since then no answer is known to be wrong."""
    truth = None if solution is None or solution != solution else _read(_final(str(solution)))  # the latter is NaN
    if truth is None:
        return None
    given = _final(given or "")
    if truth.words and (choice := CHOICE.fullmatch(_plain(given))):
        return float(truth.words == choice[1].casefold())
    answer = _read(given)
    if answer is None or (truth.unit and answer.unit and truth.unit != answer.unit):
        return 0.0
    if truth.words and answer.words:
        return float(truth.words == answer.words)
    from math_verify import verify  # it imports SymPy, which takes a second

    limit = _no_limit_in_a_thread("timeout_seconds")
    return float(bool(truth.values and answer.values) and verify(list(truth.values), list(answer.values), **limit))


def _no_limit_in_a_thread(keyword: str) -> dict[str, None]:
    """math_verify limits its time with a signal, which only the main thread gets. A scheduler's `step` has its own."""
    return {} if threading.current_thread() is threading.main_thread() else {keyword: None}


def last_boxed(text: str) -> str | None:
    """Return the content of the last box. Boxes that end the text as a list, such as two roots, are one answer."""
    boxes: list[tuple[int, int]] = []
    for found in BOX.finditer(text):
        if boxes and found.start() < boxes[-1][1]:
            continue
        if (end := _closing_brace(text, found.end())) is None:
            break
        if boxes and not BETWEEN_BOXES.fullmatch(text, boxes[-1][1] + 1, found.start()):
            boxes.clear()
        boxes.append((found.end(), end))
    return ", ".join(dict.fromkeys(text[start:end] for start, end in boxes)) if boxes else None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.compile(r"(?<!\\)[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    return None


def _final(text: str) -> str:
    """Return the part that is marked as the answer, or else the whole text."""
    text = tagged[1] if (tagged := TAGGED.search(text)) else text
    boxed = last_boxed(text)
    text = (text.rpartition("####")[2] if boxed is None else boxed).strip().removesuffix(".").strip()
    delimited = DELIMITED.fullmatch(text)
    return next(filter(None, delimited.groups())).strip() if delimited else text


def _plain(text: str) -> str:
    return " ".join(re.sub(r"\\[ ,;!]|~|\*\*(?=\D)|\*\*\Z", " ", TEXT_COMMAND.sub(r" \1", text)).split())


@lru_cache(maxsize=4096)
def _read(text: str) -> Answer | None:
    if not (plain := _plain(text)):
        return None
    bare = plain.strip("(). ")
    if WORDS_ALONE.fullmatch(bare):
        is_short = len(bare.split()) <= MAX_WORDS or TEXT_COMMAND.fullmatch(text)
        values = _parsed(r"\pi" if bare in ("pi", "π") else bare) if len(bare) == 1 or bare == "pi" else ()
        return Answer(bare.casefold(), values) if is_short else None
    unit = None
    if (quantity := QUANTITY.fullmatch(plain)) and _is_unit(quantity, text):
        name = quantity[3].lower()
        unit = UNIT_NAMES.get(name) or UNIT_NAMES.get(name.removesuffix("s"))
        text = plain = quantity[1]
    values = _parsed_prose(text) if HAS_DELIMITERS.search(text) or PROSE.search(plain) else _parsed(text)
    return Answer(values=values, unit=unit) if values else None


def _is_unit(quantity: re.Match[str], text: str) -> bool:
    """Whether the letters after a number are a unit. In `2x` or `3 ab` they are variables."""
    name = quantity[3].lower()
    is_apart = bool(quantity[2])
    if NOT_UNITS.intersection(name.split()):
        return False
    if len(name) == 1:
        return bool(TEXT_COMMAND.search(text)) or (is_apart and name in UNIT_NAMES)
    return name in UNIT_NAMES or (is_apart and (len(name) > 2 or bool(TEXT_COMMAND.search(text))))


def _parsed(latex: str) -> tuple[object, ...]:
    """Parse in a box: without delimiters, math_verify would take the first number for the whole expression."""
    from math_verify import LatexExtractionConfig, parse

    latex = f"{Decimal(latex):f}" if EXPONENT_FORM.fullmatch(latex) else latex.translate(str.maketrans(SYMBOLS))
    latex = re.sub(r"(?<!\\)%|\s*(?:\\text\{\s*)?percent\b\}?", r"\\%", re.sub(r"\\?\$", "", latex))
    latex = re.sub(r"(?:√|(?<![\\a-z])sqrt)\s*(?:\(([^()]*)\)|(\d+))", lambda m: rf"\sqrt{{{m[1] or m[2]}}}", latex)
    latex = re.sub(r"(?<![\\a-zA-Z])pi\b", r"\\pi", latex).replace("**", "^").replace("{,}", "")
    config = LatexExtractionConfig()
    # math_verify's removal of units would also take the last variables off an expression.
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    limit = _no_limit_in_a_thread("parsing_timeout")
    return tuple(parse(rf"\boxed{{{latex}}}", [config], "no_fallback", "first_match", **limit))


def _parsed_prose(text: str) -> tuple[object, ...]:
    from math_verify import parse

    limit = _no_limit_in_a_thread("parsing_timeout")
    return tuple(parse(text, fallback_mode="no_fallback", extraction_mode="first_match", **limit))
