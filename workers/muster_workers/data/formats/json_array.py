"""Streams the items of a JSON array with ijson, and gives each the value that Python's `json` would.

ijson refuses NaN, Infinity and control characters in strings, all of which users' files hold. Its C back end also
misreads half a surrogate pair, and raises `SystemError` on a huge number. Each such token is therefore wrapped in a
string that starts with NUL, and `json` decodes it once ijson has passed it on.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

from muster_workers.base.failures import BadInput
from muster_workers.data.text import LONGEST_CELL, TextFile

DECODER = json.JSONDecoder(strict=False)
TOO_DEEP = "it is nested too deep"

_DEEPEST = 900  # ijson has no limit, but `json` must be able to write the value again within Python's recursion limit
_NO_COMMA = "Expecting ',' delimiter"
_NO_NAME = "Expecting property name enclosed in double quotes"
_CAUSES = {
    **dict.fromkeys(("after array element", "after key and value"), _NO_COMMA),
    **dict.fromkeys(("unallowed token", "invalid char in json", "invalid string in json"), "Expecting value"),
    "invalid object key": _NO_NAME,
    "object key and value must": "Expecting ':' delimiter",
    "premature EOF": "the file is cut short",
}
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_SAFE_STRING = r'"(?:[^"\\\x00-\x1f]++|\\(?!u[dD]|u0000).)*+"'
_WHOLE_TOKENS = re.compile(rf'(?:[^"]*+{_STRING}|[^"]*[,\]])*+', re.DOTALL)
_SAFE_NUMBER = r"-?[0-9]{1,40}+(?:\.[0-9]{1,40}+)?+(?:[eE][+-]?[0-9]{1,3}+)?+(?![0-9.eE+-])"
_SAFE_RUN = rf"(?:[\t\n\r ,:{{}}\[\]a-z]++|{_SAFE_STRING}|{_SAFE_NUMBER})++"
# A string's closing quote is optional here, so that one which the file never closes is scanned only once.
_UNSAFE = rf"{_STRING}?|-?[0-9][0-9.eE+-]*+|NaN|-?Infinity"
_TOKEN = re.compile(rf"{_SAFE_RUN}|(?P<unsafe>{_UNSAFE})|(?P<space>[\s\x1a])", re.DOTALL)


def array_items(file: TextFile) -> Iterator[Any]:
    """Yield the items of a file that starts with `[`. Raise `BadInput` if it is malformed, or an item is too large."""
    import ijson  # `make gpu` runs without it

    builder, depth, count = ijson.ObjectBuilder(), 0, 0
    try:
        unfinished = 0
        for length, events in _events(file):
            unfinished += length
            for event, value in events:
                if event in ("start_map", "start_array"):
                    if (depth := depth + 1) > _DEEPEST:
                        raise ijson.JSONError(TOO_DEEP)
                    if depth == 1:
                        continue
                elif event in ("end_map", "end_array") and not (depth := depth - 1):
                    continue
                builder.event(event, value := _python_value(value))
                if event == "map_key" and type(value) is not str:
                    raise ijson.JSONError(_NO_NAME)
                if depth == 1:
                    yield builder.value
                    count, unfinished = count + 1, 0
            if unfinished > LONGEST_CELL:
                raise BadInput(f"Item {count + 1} of {file.name} has over {LONGEST_CELL:,} characters")
    except (ijson.JSONError, ValueError) as error:
        if not depth:
            raise BadInput(f"{file.name} is not JSON: more follows its array") from None
        number, cause = count + 1, getattr(error, "msg", None) or _cause(error)
        if depth == 1 and cause == _NO_COMMA:
            number, cause = count, "Expecting ',' or ']' after it"
        raise BadInput(f"{file.name} is not JSON, at item {number} ({cause})") from None


def _events(file: TextFile) -> Iterator[tuple[int, list[tuple[str, Any]]]]:
    """Yield the length and the parser's events of each piece. The events before an error are yielded before it."""
    import ijson

    parser, rest = ijson.basic_parse_coro(events := ijson.sendable_list()), ""
    for piece in chain(filter(None, file.pieces()), [""]):
        text = rest + piece
        whole = _WHOLE_TOKENS.match(text)
        end = whole.end() if whole and piece else len(text)
        rest = text[end:]
        try:
            if end:  # ijson takes empty bytes for the end of the file.
                parser.send(_TOKEN.sub(_made_safe, text[:end]).encode(errors="surrogatepass"))
            if not piece:
                parser.close()
        except ijson.JSONError:
            yield 0, events
            raise
        yield len(piece), events
        events.clear()


def _made_safe(token: re.Match[str]) -> str:
    if token["unsafe"]:
        return json.dumps("\0" + token[0])
    return " " if token["space"] else token[0]


def _python_value(value: Any) -> Any:
    """Undo `_made_safe`, and turn a decimal into a float. ijson's own `use_float` refuses integers over 64 bits."""
    if type(value) is str:
        return DECODER.decode(value[1:]) if value.startswith("\0") else value
    return float(value) if type(value) is Decimal else value


def _cause(error: Exception) -> str:
    """Return the cause in `json`'s words, else the first line of ijson's message. Its other lines quote the file."""
    message = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
    cause = re.sub(r"^(lexical|parse) error: ", "", message.partition("\n")[0]).rstrip(".")
    return next((words for start, words in _CAUSES.items() if cause.startswith(start)), cause)
