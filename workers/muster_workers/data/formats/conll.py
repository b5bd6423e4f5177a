"""CoNLL files: a line for each word, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from muster_workers.base.failures import BadInput
from muster_workers.data.formats.base import DataFile, FileFormat
from muster_workers.data.records import Record, Source
from muster_workers.data.text import LONGEST_CELL, Empty, TextFile

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes")
_LINES_INSPECTED = 5000
_TAG = re.compile(r"O|[BIESLUM]-\S+")
_NUMBER = re.compile(r"\d+")
_OF_SEVERAL_WORDS = re.compile(r"\d+[-.]\d+")  # CoNLL-U's contractions and empty nodes
_COMMENT = re.compile(r"#\s*(id\b|[\w .-]+ =)")
_UPOS = 3
_CONLLU_FIELDS = 10


class Conll(Source):
    """Its columns are `tokens` and `tags`, and each field by its number from 1."""

    row_is = "sentence"

    def __init__(self, file: TextFile) -> None:
        self._file = file
        lines = [line for line in islice(file.lines(), _LINES_INSPECTED) if not _is_break(line)]
        plain = [line for line in lines if not line.startswith("#")]
        self._separator = "\t" if 2 * sum("\t" in line.strip() for line in plain) > len(plain) else None
        rows = list(map(self._fields, plain))
        self._width = max(widths := Counter(map(len, rows)), key=widths.__getitem__, default=0)
        rows = [row for row in rows if len(row) == self._width]
        self._is_numbered = self._width > 1 and _is_mostly(_NUMBER, rows, 0)
        is_tag_first = self._width == 2 and _is_mostly(_TAG, rows, 0)
        word = int(self._is_numbered or is_tag_first)
        tagged = [field for field in range(self._width) if field != word and _is_mostly(_TAG, rows, field)]
        starts_well = bool(tagged) and len(self._fields(plain[0])) == self._width
        self.has_entities = starts_well and bool(_TAG.fullmatch(rows[0][tagged[0]]))
        self._places = {"tokens": word}
        if tagged or self._width > word + 1:
            # CoNLL-2003 has chunks before its entities. Numbered files have nested entities or notes after theirs.
            otherwise = _UPOS if self._width == _CONLLU_FIELDS else self._width - 1
            self._places["tags"] = tagged[0 if self._is_numbered else -1] if tagged else otherwise
        self._places |= {str(field + 1): field for field in range(self._width)}
        self.columns = list(self._places)

    def records(self, positions: Sequence[int]) -> Iterator[Record]:
        fields = [self._places[self.columns[position]] for position in positions]
        for is_break, lines in groupby(enumerate(self._file.lines(), 1), lambda each: _is_break(each[1])):
            rows = [] if is_break else list(self._words(lines))
            if odd := next((number for number, row in rows if len(row) != self._width), None):
                fault = f"Line {odd} of {self._file.name} does not have {self._width} fields, as the others do"
                yield Record(f"line {odd}", [None] * len(fields), fault)
            elif rows:
                yield Record(f"line {rows[0][0]}", [[row[field] for _, row in rows] for field in fields])

    def _words(self, sentence: Iterable[tuple[int, str]]) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the fields of each word."""
        length = 0
        for number, line in sentence:
            if (length := length + len(line)) > LONGEST_CELL:
                raise BadInput(
                    f"The sentence at line {number} of {self._file.name} has over {LONGEST_CELL:,} characters; "
                    "put an empty line after each sentence"
                )
            if self._is_word(line):
                yield number, self._fields(line)

    def _fields(self, line: str) -> list[str]:
        if self._separator is None:
            return re.split(r"[ \t]+", line.strip(" \t\n"))  # A no-break space may be part of a word.
        return [field.strip(" ") for field in line.rstrip(" \t\n").split("\t")]

    def _is_word(self, line: str) -> bool:
        """A line that starts with # may be a comment, or the word `#`, or a hashtag."""
        if self._is_numbered:
            return not (line.startswith("#") or _OF_SEVERAL_WORDS.fullmatch(self._fields(line)[0]))
        return not (line.startswith("#") and (_COMMENT.match(line) or len(self._fields(line)) != self._width))


def _is_break(line: str) -> bool:
    return line.isspace() or line.startswith("-DOCSTART-")


def _is_mostly(pattern: re.Pattern[str], rows: Sequence[Sequence[str]], field: int) -> bool:
    return sum(bool(pattern.fullmatch(row[field])) for row in rows) > 0.8 * len(rows)


def _matches(file: DataFile) -> bool:
    """Under another name, such as `test.txt`, it is known by a field of tags that starts without a header."""
    return file.is_asked_for("tokens") and (file.text.suffix in _SUFFIXES or bool(Conll(file.text).has_entities))


def _open(file: DataFile) -> Conll:
    if "1" not in (source := Conll(file.text)).columns:
        raise Empty(file.text.name)
    return source


FORMAT = FileFormat(_SUFFIXES, matches=_matches, open=_open, holds_manifests=False)
