"""Keeping users' text as text, in each format that the suite writes."""

import re
from collections.abc import Sequence

from tabulate import tabulate

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# An underscore inside a word is no emphasis, which keeps names such as layer_norm searchable.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def plain(text: str) -> str:
    """Control characters spelled out. XML cannot hold them, and a terminal would obey them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def markdown(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(plain(text).split())).translate(_ENTITIES)


def markdown_table(rows: Sequence[Sequence[str]], headers: Sequence[str]) -> str:
    """From texts that are escaped already. Columns are not padded, since one long text would widen every row."""
    table = tabulate(rows, headers, tablefmt="github", disable_numparse=True)
    head, rule, *body = re.sub(" {2,}", " ", table).split("\n")
    return "\n".join([head, re.sub("-+", " --- ", rule), *body])


def spreadsheet(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    text = plain(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def is_web_address(link: str) -> bool:
    return link.startswith(("https://", "http://"))
