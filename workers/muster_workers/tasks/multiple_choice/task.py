"""The prediction is the choice that a language model finds likeliest after the question."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import torch

from muster_workers.data.cell_refs import Unreadable
from muster_workers.interfaces.labels import unlabelled
from muster_workers.interfaces.sample_browser import samples_block
from muster_workers.interfaces.samples import Sample, as_text, content_hash
from muster_workers.interfaces.task import (
    TRUNCATED,
    Columns,
    Predicted,
    Scores,
    Summary,
    Task,
    TaskContext,
    Unanswered,
    as_64_bits,
)
from muster_workers.models.capabilities import Context, LogLikelihood, Prepared, Refused
from muster_workers.tasks.classification import mistakes, report
from muster_workers.tasks.multiple_choice.choices import has_no_answer, readings
from muster_workers.tasks.multiple_choice.listing import QuestionLister
from muster_workers.tasks.prompting.prompter import Prompter, content_of, question_of, separator
from muster_workers.tasks.prompting.warnings import about_chat, about_scoring_reasoning, about_truncation


class _Question(NamedTuple):
    request: object
    characters: list[int]
    """The length of each choice."""
    prompt: str


class MultipleChoice(Task[LogLikelihood]):
    lister = QuestionLister

    def __init__(self, model: LogLikelihood, context: TaskContext) -> None:
        super().__init__(model, context)
        self._prompter = Prompter(self.params.prompt, context.contents)

    @classmethod
    def sample_hash(cls, sample: Sample) -> int:
        """Leave the template's wording out, so that two prompts can be compared."""
        if "input" in sample.cells:
            return super().sample_hash(sample)
        choices, keys = sample.cells["choices"], sample.cells["keys"]
        question = content_of("template", sample, but=choices)
        return content_hash(sample.label, {"input": question, "choices": choices, "keys": keys})

    def prepare(self, sample: Sample) -> _Question:
        question, choices = self._question(sample), _choices_of(sample)
        if not all(map(str.strip, choices)):
            raise Unreadable("one of its choices is empty")
        prompt = self.model.prompt_text(context := self._prompter.context(question))
        request = self.model.continuations_request(context, [separator(prompt, each) + each for each in choices])
        return _Question(request, list(map(len, choices)), prompt)

    def predict(self, samples: Iterable[Prepared]) -> Iterator[Predicted | Unanswered]:
        asked, questions, answers = list(samples), [], []
        replies = self.model.log_likelihoods([each._replace(value=each.value.request) for each in asked])
        for question, reply in zip(asked, replies, strict=True):
            if isinstance(reply, Refused):
                yield Unanswered(question, reply)
            else:
                questions.append(question)
                answers.append(reply)
        values = [torch.tensor(answer.values, dtype=torch.float64) for answer in answers]
        log_shares = [each.log_softmax(dim=0) for each in values]
        lengths = (torch.tensor(question.value.characters) for question in questions)
        columns = {
            "prediction": [int(each.argmax()) for each in values],
            "score": [float(each.max().exp()) for each in log_shares],
            "normalized_prediction": [int(each.argmax()) for each in map(torch.div, values, lengths)],
            "log_likelihoods": [answer.values for answer in answers],
            "truncated": [answer.truncated for answer in answers],
        }
        prompts = {"prompt": [each.value.prompt for each in questions]} if self.params.prompt else {}
        yield Predicted(questions, {**columns, **prompts}, log_shares)

    def outputs(self, predicted: Predicted) -> Columns:
        return {TRUNCATED if name == "truncated" else name: column for name, column in predicted.columns.items()}

    def prompting(self) -> dict[str, Any]:
        return self._prompter.settings()

    def read_label(self, sample: Sample) -> int:
        _choices_of(sample)  # A label means nothing without them.
        if has_no_answer(sample.label, sample.cells, self.params.label_map):
            raise unlabelled(sample.label)
        return readings(sample.label, sample.cells, self.params.label_map)[self.context.contents.answer_reading]

    def score(self, predicted: Predicted, labels: Sequence[int]) -> Columns:
        losses = [-float(log_shares[label]) for log_shares, label in zip(predicted.details, labels, strict=True)]
        answer = {name: predicted.columns[name] for name in ("prediction", "score")}
        return {"label": labels, **answer, "loss": losses, **predicted.columns}

    def summarize(self, scores: Scores) -> Summary:
        worst = mistakes.worst(scores, lambda sample, index: sample.cells["choices"][index])
        worst = [each._replace(sample=self._with_input(each.sample)) for each in worst]
        self.context.rank.save_artifact("mistakes.csv", mistakes.as_csv(worst, with_texts=True))
        summary = Summary(report=report.worst_texts(worst), truncated=pc.sum(scores.table["truncated"]).as_py())
        summary.warnings = [*about_chat(self.model, self.params.prompt)]
        if prompt := self.params.prompt:
            summary.report = [*summary.report, samples_block(scores)]
            summary.warnings += [*about_scoring_reasoning(self.model, prompt), *about_truncation(summary.truncated)]
        return summary

    def summary_columns(self, schema: pa.Schema) -> list[str]:
        return ["score", "truncated"]

    def hashed(self, table: pa.Table) -> Iterator[bytes]:
        return as_64_bits(table, "index", "label", "prediction", "score")

    def _question(self, sample: Sample) -> Context:
        return question_of(self.params.prompt, sample) if self.params.prompt else as_text(sample.cells["input"])

    def _with_input(self, sample: Sample) -> Sample:
        return sample._replace(cells=sample.cells | {"input": self.model.prompt_text(self._question(sample))})


def _choices_of(sample: Sample) -> list[str]:
    if not sample.cells["choices"]:
        raise Unreadable("its choices are not a list of two or more texts (see `columns.choices`)")
    return list(map(as_text, sample.cells["choices"]))
