"""The ways in which people write a number."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from derand_torch.tables.text import flags, matches, tidy

_GAPS = " '’\u00a0\u202f\u2009"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = {
    mark: rf"[+-]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{other}{_GAPS}][0-9]{{3}})+"
    rf"|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    for mark, other in _OTHER_MARK.items()
}
_PLAIN = r"-?[0-9]+(?:\.[0-9]+(?:[eE][+-][0-9]+)?)?"
PLAIN_TWOFOLD = r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}"
_INFINITY = r"[+-]?(?i:inf|infinity)"
# Those who pay in these mostly write 1.234 for a thousand and more.
COMMA_CURRENCY = r"R\$|[€₺₫₽₴]|[Kk]r\.?|zł|Kč|Ft|lei|Rp|EUR|BRL|SEK|NOK|DKK|PLN|CZK|HUF"
_CURRENCY = (
    rf"{COMMA_CURRENCY}|[A-Z]{{0,2}}\$|\p{{Sc}}|Rs\.?|Fr\.|USD|GBP|CHF|JPY|CAD|AUD|NZD|CNY|INR|MXN|ZAR"
)
_MONEY = rf"[{_GAPS}]*(?:{_CURRENCY})[{_GAPS}]*"


def readings(texts: pa.Array) -> list[np.ndarray]:
    """Each text's value with a decimal point, and with a decimal comma; NaN where it has none."""
    if matches(texts, _PLAIN).all():  # the common case, and far faster
        point = texts.cast(pa.float64()).to_numpy()
        comma = np.where(flags(pc.match_substring(texts, ".")), np.nan, point)
        twofold = matches(texts, PLAIN_TWOFOLD)
        comma[twofold] = (1000 * point[twofold]).round()
        return [point, comma]
    texts = pc.utf8_normalize(texts, "NFKC")  # full-width digits, and spaces that do not break
    divisor = np.where(matches(texts, ".*%"), 100.0, 1.0)
    for pattern, replacement in (
        ("[−–]", "-"),
        (rf"^(?:{_MONEY}-|-{_MONEY})$", "0"),  # as accountants write zero,
        (rf"{_MONEY}|[{_GAPS}]*%$|^'", ""),
        (r"([0-9][.,])--?$", r"\100"),  # a whole amount,
        (r"^\((.+)\)$", r"-\1"),  # and a negative one
        (r"^(.+)-$", r"-\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    both = []
    for mark, other in _OTHER_MARK.items():
        valid = matches(texts, f"{_NUMBER[mark]}|{_INFINITY}")
        plain = pc.replace_substring_regex(texts.filter(valid), f"[{other}{_GAPS}]", "")
        values = np.full(len(texts), np.nan)
        values[valid] = pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy()
        both.append(values / divisor)
    return both


def decimal_marks(texts: pa.Array) -> set[str]:
    """The decimal marks that the texts of one column cannot be read without."""
    point, comma = readings(texts)
    alone = {".": np.isnan(comma) & ~np.isnan(point), ",": np.isnan(point) & ~np.isnan(comma)}
    return {mark for mark, where in alone.items() if where.any()}


def marks_by_padding(texts: pa.Array) -> set[str]:
    """Whoever writes 750 and 800 without decimals does not pad 1.25 to 1.250: that mark parts thousands."""
    if len(texts.filter(matches(texts, r"\D*[1-9]\d\d\D*")).unique()) < 2:
        return set()
    return {mark for mark, other in _OTHER_MARK.items() if matches(texts, rf".*[{other}]\d\d0\D*").any()}


def plain_number(text: str, mark: str = ".") -> str | None:
    """One spelling for each number, since a file may hold 17 as `17.0` or `17,0`. None for other text."""
    for decimal in (mark, _OTHER_MARK[mark]):
        if len(text) < 40 and re.fullmatch(_NUMBER[decimal], text):
            plain = re.sub(f"[{_OTHER_MARK[decimal]}{_GAPS}]", "", text).replace(decimal, ".")
            if whole := re.fullmatch(r"([+-]?[0-9]+)(\.0*)?", plain):
                return str(int(whole[1]))
            if re.fullmatch(r"[^eE]*|.*[eE][+-].*", plain):  # `12E45` is a code, not a number
                number = float(plain)
                return str(int(number)) if number.is_integer() else repr(number)
    return None


def plainly(text: str, mark: str = ".") -> str:
    """
    >>> plainly("03,10"), plainly(" New  York")
    ('3.1', 'New York')
    """
    return plain_number(text, mark) or tidy(text)
