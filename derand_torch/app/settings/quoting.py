"""Quotes an override's value for the user, so that Hydra takes it as it was typed.

Hydra's parser finds the lists, dicts and sweeps. Whatever it would refuse or retype is percent-encoded
while it does, and then decoded and put in Hydra's quotes.
"""

import re
from typing import Any
from urllib.parse import unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

_RETYPED = re.compile(r"[\d%]|\b(true|false|null|inf|nan)\b", re.IGNORECASE)
_CALL = r"\((?:[^()]|\([^()]*\))*\)"
_QUOTED = r"'(?:\\.|[^'])*'" + r'|"(?:\\.|[^"])*"'
_NUMBERS = r"\s*\[[-+.,\d\s]*\]"  # a list inside a dict
_ENCODED_KEY = re.compile(r"_hex_((?:[0-9a-f]{2})+)")


def parse(value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return None


def quoted(value: str, as_text: bool) -> str:
    """`value` in Hydra's syntax. `as_text`, what looks like a number or a truth value stays text too.

    >>> print(quoted(">50K", False), quoted("[Größe, tpr(a=1, b=2) >= 0.9]", False), quoted("1_0,2", False))
    '>50K' ['Größe','tpr(a=1, b=2) >= 0.9'] 1_0,2
    >>> print(quoted("18_25,1.10", True), quoted("[01,true]", True), quoted("null", True))
    '18_25','1.10' ['01','true'] null
    """
    if parse(value) is None:
        masked = parse(_masked_items(value))
        return _written(masked) if masked else _quoted_text(value)
    if not as_text or value == "null":
        return value
    masked = parse(_RETYPED.sub(lambda match: _mask(match[0]), value))
    return _written(masked) if masked else value  # such as range(1,4), which asks for numbers


def key_for(name: str) -> str:
    """Hydra has no quotes for keys, so a name that is not a plain word travels encoded.

    >>> key_for("zip"), with_plain_keys({key_for("Größe in m"): 1, key_for("01"): 2})
    ('zip', {'Größe in m': 1, '01': 2})
    """
    is_plain = name.isascii() and name.isidentifier() and not _RETYPED.fullmatch(name)
    return name if is_plain else f"_hex_{name.encode().hex()}"


def with_plain_keys(node: Any) -> Any:
    """A composed config with the names that `key_for` encoded."""
    if not isinstance(node, dict):
        return node
    return {_plain_key(key): with_plain_keys(value) for key, value in node.items()}


def _plain_key(key: Any) -> Any:
    match = _ENCODED_KEY.fullmatch(str(key))
    return bytes.fromhex(match[1]).decode() if match else key


def _mask(text: str) -> str:
    return "".join(f"%{byte:02x}" for byte in text.encode(errors="surrogateescape"))


def _masked_items(value: str) -> str:
    """A list or dict that Hydra refuses, with only its punctuation left. Anything else is one text."""
    if value[:1] + value[-1:] not in ("[]", "{}"):
        return _mask(value)
    marks = ",:" if value.startswith("{") else ","
    item = rf"(?<=:)({_NUMBERS})|\s*(?:{_QUOTED})\s*(?![^{marks}])|(?:{_CALL}|[^{marks}])+"
    items = re.sub(item, lambda match: match[1] or _mask(_without_quotes(match[0].strip())), value[1:-1])
    return value[0] + ",".join(filter(None, items.split(","))) + value[-1]


def _without_quotes(item: str) -> str:
    override = parse(item) if item.startswith(("'", '"')) else None
    return str(override.value()) if override else item


def _written(override: Override) -> str:
    choices = override.sweep_iterator() if override.is_choice_sweep() else [override.value()]
    return ",".join(map(_unmasked, choices))


def _unmasked(node: Any) -> str:
    if isinstance(node, list):
        return f"[{','.join(map(_unmasked, node))}]"
    if isinstance(node, dict):
        pairs = (f"{key_for(unquote(key))}:{_unmasked(value)}" for key, value in node.items())
        return f"{{{','.join(pairs)}}}"
    text = node.text if isinstance(node, QuotedString) else str(node)
    return _quoted_text(unquote(text, errors="surrogateescape"))


def _quoted_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
