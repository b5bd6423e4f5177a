from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import jiwer
import pyarrow.compute as pc

from muster.wire.tasks.automatic_speech_recognition import SpeechArgs
from muster_workers.base.blocks import Alignments, Block, Table
from muster_workers.base.numbers import exact
from muster_workers.data.audio import decode_audio
from muster_workers.data.text import decoded
from muster_workers.interfaces.samples import Sample, as_text
from muster_workers.interfaces.task import Columns, Predicted, Scores, Summary, Task
from muster_workers.models.capabilities import Prepared, Transcriber
from muster_workers.models.versions import versions_of
from muster_workers.tasks.automatic_speech_recognition.listing import ClipLister
from muster_workers.tasks.automatic_speech_recognition.normalization import normalized

_EDITS = ("substitutions", "deletions", "insertions")
_MOST_WORDS_SHOWN = 200


class SpeechRecognition(Task[Transcriber]):
    lister = ClipLister
    args: SpeechArgs

    def prepare(self, sample: Sample) -> object:
        return decode_audio(sample.cells["input"], self.model.sampling_rate)

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted]:
        for sample, text in self.model.transcribe(samples, self.args.language):
            yield Predicted([sample], {"prediction": [text]})

    def preprocessing(self) -> dict[str, Any]:
        scoring = {"normalization": self.args.normalization} if self.params.has_labels else {}
        return self.model.facts.preprocessing | {"language": self.args.language} | scoring

    def read_label(self, sample: Sample) -> str:
        label = super().read_label(sample)
        return as_text(decoded(label, self.params.encoding) if isinstance(label, bytes) else label)

    def score(self, predicted: Predicted, labels: Sequence[str]) -> Columns:
        [output] = predicted.columns["prediction"]
        label, prediction = (normalized(text, self.args.normalization) for text in (*labels, output))
        by_word, by_character = jiwer.process_words(label, prediction), jiwer.process_characters(label, prediction)
        row = {"label": label, "prediction": prediction, "output": output, "correct": label == prediction}
        edits = {name: getattr(by_word, name) for name in _EDITS}
        counts = {"words": len(label.split()), "word_errors": sum(edits.values()), **edits, "characters": len(label)}
        counts["character_errors"] = sum(getattr(by_character, name) for name in _EDITS)
        return {name: [value] for name, value in (row | counts).items()}

    def summarize(self, scores: Scores) -> Summary:
        return Summary(report=_report(scores), versions=versions_of("jiwer", "soundfile", "scipy"))


def _report(scores: Scores) -> Iterator[Block]:
    yield Table("Words", [(name, exact(pc.sum(scores.table[name]).as_py())) for name in ("words", *_EDITS)])
    rows, shown = scores.worst(scores.table["word_errors"]), []
    for row, sample in zip(map(scores.row, rows), scores.fetch(rows), strict=True):
        heading = f"{sample.name}: {row['word_errors']:,} wrong of {row['words']:,}"
        shown.append((heading, aligned(row["label"], row["prediction"])[:_MOST_WORDS_SHOWN]))
    note = "The clips with the most wrong words. The transcript is above, and what the model heard is below."
    yield Alignments("Worst mistakes", shown, note=note)


def aligned(label: str, prediction: str) -> list[tuple[str, str]]:
    right, given = label.split(), prediction.split()
    return [
        pair
        for run in jiwer.process_words(label, prediction).alignments[0]
        for pair in zip_longest(
            right[run.ref_start_idx : run.ref_end_idx], given[run.hyp_start_idx : run.hyp_end_idx], fillvalue=""
        )
    ]
