"""A number or a date as a spreadsheet shows it in English, by its format code (ECMA-376).

Readers of workbooks give only the value and the code: 123 and `00000`, where people see 00123.
"""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import lru_cache
from typing import Final

_TOKEN = re.compile(r'(?is)"[^"]*"|[\\_*].|\[[^]]*]|General|AM/PM|E[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.')
_CONDITION = re.compile(r"\[([<>=]+)(-?[0-9]+(?:\.[0-9]+)?)]")
_COMPARISONS: Final = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGITS: Final = ("0", "#", "?")
_EXACT: Final = Context(prec=1000, rounding=ROUND_HALF_UP)
# These two built-in codes stand for the short date of whoever opens the file.
_BY_LOCALE: Final = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
_DAY_ZERO: Final = datetime(1899, 12, 30)


def as_shown(value: float | date | time | timedelta, code: str) -> str:
    sections = _sections(_BY_LOCALE.get(code, code))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        # A spreadsheet keeps 15 digits, so 0.1 + 0.2 is 0.3. Other programs write longer ids.
        number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
        return _number(number, sections).strip()
    if isinstance(value, timedelta):
        value = _DAY_ZERO + value
    elif isinstance(value, time):
        value = datetime.combine(_DAY_ZERO, value)
    elif not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return (value.isoformat(" ") if code == "General" else _moment(value, sections[0])).strip()


@lru_cache(maxsize=1024)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str:
    if token.startswith("[$"):  # a currency and its locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if len(token) > 1 and token[0] in "[_*":  # colours, conditions and padding
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _number(number: Decimal, sections: list[list[str]]) -> str:
    tokens, signed = _section_for(number, sections)
    sign, number = "-" * (signed and number < 0), abs(number)
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    plain = f"{number.normalize(_EXACT):f}"
    if not places:
        shown = (
            plain if token.lower() in ("general", "@") else _literal(token) for token in tokens
        )
        return sign + "".join(shown)
    if "?" in tokens and "/" in tokens:  # a fraction, which the number itself says more exactly
        return sign + plain
    scaled = places[-1] + 1
    while tokens[scaled : scaled + 1] == [","]:  # each one at the end divides by a thousand
        scaled += 1
    number = number.scaleb(2 * tokens.count("%") - 3 * (scaled - places[-1] - 1), _EXACT)
    tokens = tokens[: places[-1] + 1] + tokens[scaled:]
    exponent = next((at for at, token in enumerate(tokens) if token.upper() in ("E+", "E-")), None)
    if exponent is not None:
        return sign + _scientific(number, tokens[:exponent], tokens[exponent:])
    shown_digits = _fixed(number, tokens)
    return sign * any(digit in shown_digits for digit in "123456789") + shown_digits


def _section_for(number: Decimal, sections: list[list[str]]) -> tuple[list[str], bool]:
    """The sections are for positive, negative and zero, or else each has its condition."""
    if any(map(_CONDITION.fullmatch, sections[0])):
        for tokens in sections:
            test = next(filter(None, map(_CONDITION.fullmatch, tokens)), None)
            if not test or _COMPARISONS.get(test[1], operator.eq)(number, Decimal(test[2])):
                return tokens, "-" not in tokens
        return ["General"], True
    if number < 0 and len(sections) > 1 and "@" not in sections[1]:
        return sections[1], False
    return sections[2 if not number and len(sections) > 2 else 0], True


def _scientific(number: Decimal, mantissa: list[str], exponent: list[str]) -> str:
    whole, decimals = _split_at_point(mantissa)
    rounding = Context(prec=1 + _count_digits(decimals), rounding=ROUND_HALF_UP)
    power = rounding.plus(number).adjusted() if number else 0
    power -= power % max(_count_digits(whole), 1)
    mark = exponent[0][0] + ("-" if power < 0 else exponent[0][1].strip("-"))
    return (
        _fixed(number.scaleb(-power), mantissa) + mark + _fixed(Decimal(abs(power)), exponent[1:])
    )


def _split_at_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    point = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:point], tokens[point:]


def _count_digits(tokens: list[str]) -> int:
    return sum(token in _DIGITS for token in tokens)


def _fixed(number: Decimal, tokens: list[str]) -> str:
    left, right = _split_at_point(tokens)
    rounded = number.quantize(Decimal(1).scaleb(-_count_digits(right)), context=_EXACT)
    whole, _, fraction = f"{rounded:f}".partition(".")
    digits = iter(fraction.rstrip("0"))
    shown = (next(digits, t.strip("#?")) if t in _DIGITS else _literal(t) for t in right)
    return _whole(whole.lstrip("0").zfill(left.count("0")), left) + "".join(shown)


def _whole(digits: str, tokens: list[str]) -> str:
    """Digits fill the places from the right, and the first place takes all that are left."""
    places = [index for index, token in enumerate(tokens) if token in _DIGITS]
    if not places:
        return "".join(map(_literal, tokens)) + digits
    pieces = list(map(_literal, tokens))
    if "," in tokens[places[0] : places[-1]]:
        grouped = re.sub(r"(?<=.)(?=(?:...)+$)", ",", digits)
        return "".join([*pieces[: places[0]], grouped, *pieces[places[-1] + 1 :]])
    for place in reversed(places[1:]):
        digits, pieces[place] = digits[:-1], digits[-1:]
    pieces[places[0]] = digits
    return "".join(pieces)


def _moment(moment: datetime, tokens: list[str]) -> str:
    codes = [token.lower() for token in tokens]
    if not any(code.startswith("s") and "." in code for code in codes):
        moment = (moment + timedelta(milliseconds=500)).replace(microsecond=0)
    elapsed = int((moment - _DAY_ZERO).total_seconds())
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    numbers = {"d": moment.day, "m": moment.month, "h": hour, "s": moment.second}
    totals = {"h": elapsed // 3600, "m": elapsed // 60, "s": elapsed}
    names = {"y": "%y", "yy": "%y", "yyy": "%Y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B"}
    names |= {"ddd": "%a", "dddd": "%A", "am/pm": "%p"}
    units = {at: m[1] for at, code in enumerate(codes) if (m := re.match(r"\[?([ymdhs])", code))}
    pieces = []
    for at, code in enumerate(codes):
        letters, point, decimals = code.strip("[]").partition(".")
        if code in names:
            pieces.append(moment.strftime(names[code]))
        elif at not in units or letters.strip(units[at]):  # such as [Magenta]
            pieces.append(_literal(tokens[at]))
        else:
            before = [units[index] for index in units if index < at][-1:]
            after = [units[index] for index in units if index > at][:1]
            minutes = {"m": moment.minute} if before == ["h"] or after == ["s"] else {}
            number = (totals if code.startswith("[") else numbers | minutes).get(units[at], "")
            fraction = f"{moment.microsecond:06}"[: len(decimals)]
            pieces.append(str(number).zfill(min(len(letters), 2)) + point + fraction)
    return "".join(pieces)
