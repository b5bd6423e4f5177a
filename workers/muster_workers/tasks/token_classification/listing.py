"""Makes lists of a row's words and tags, however its file spells them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from muster_workers.base.failures import BadInput
from muster_workers.data.formats.delimited import DelimitedSource
from muster_workers.data.records import Source
from muster_workers.interfaces.listing import SampleLister
from muster_workers.interfaces.samples import Sample
from muster_workers.tasks.prompting.cells import parsed

_MOST_TAGS = 10_000
_FEWEST_TO_DOUBT = 3
_SPELT_LIST = re.compile(r"""\[\s*(['"].*['"]|[\d\s,-]*)\s*\]""", re.DOTALL)
# `\w` lacks the vowel signs of many scripts.
_MARK = r"[\u0300-\u036f\u0900-\u0dff\u0e31-\u0e4e\u064b-\u0652\u05b0-\u05c7]"
_WORD = re.compile(rf"[\u3400-\u9fff]|(?:[^\W\u3400-\u9fff]|{_MARK})+|\S")


class SentenceLister(SampleLister):
    _sentences = _words = 0

    def describe(self, source: Source, positions: Mapping[str, int]) -> None:
        super().describe(source, positions)
        self._may_be_words = isinstance(source, DelimitedSource) and len(source.columns) > 1

    def input_by_name(self, free: Sequence[str], source: Source) -> dict[str, int]:
        """Take the words, where a table has the whole sentence too."""
        has_words = [name for name in ("tokens", "words") if name in free]
        return {"input": free.index(has_words[0])} if has_words else super().input_by_name(free, source)

    def sample_of(self, number: int, name: str, cells: dict[str, Any], source: Source) -> Sample:
        sample = super().sample_of(number, name, cells, source)
        words, tags = (_as_list(cell) for cell in (sample.cells["input"], sample.label))
        if isinstance(words, str):  # Tags are given for what spaces separate.
            words = words.split() if self.params.has_labels else words_in(words)
        if isinstance(tags := tags.split() or "" if isinstance(tags, str) else tags, list):
            tags = [str(self.contents.class_name(tag) if isinstance(tag, int) else tag).strip() for tag in tags]
        return sample._replace(label=tags, cells={"input": words})

    def note(self, sample: Sample) -> None:
        if type(sample.label) is list:
            self._labels |= dict.fromkeys(sample.label)
        if self._may_be_words and type(words := sample.cells["input"]) is list:
            self._sentences, self._words = self._sentences + 1, self._words + len(words)
        if len(self._labels) > _MOST_TAGS:
            raise BadInput(f"The data has over {_MOST_TAGS:,} distinct tags; check `columns.label`")

    def conclude(self) -> list[str]:
        if self._words == self._sentences >= _FEWEST_TO_DOUBT:
            raise BadInput(
                "Each row of the data has one word. Give a row for each sentence, "
                "or a CoNLL file without a header, named like test.conll"
            )
        return super().conclude()


def words_in(text: str) -> list[str]:
    """Cut running text at spaces and around punctuation, and into Chinese characters."""
    return _WORD.findall(text)


def _as_list(cell: Any) -> Any:
    if not (isinstance(cell, str) and _SPELT_LIST.fullmatch(cell.strip())):
        return cell
    listed = parsed(cell.strip())
    return listed if isinstance(listed, list) else list(map(int, numbers)) if (numbers := _numbers_in(cell)) else cell


def _numbers_in(cell: str) -> list[str]:
    """Read whole numbers as NumPy prints them, without commas."""
    numbers = cell.strip("[] \n").split()
    return numbers if all(re.fullmatch(r"-?\d{1,9}", each) for each in numbers) else []
