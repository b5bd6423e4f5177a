"""Takes the model's responses through each task's own filters, metrics and aggregations, and through its groups."""

from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from lm_eval.api.metrics import mean

from muster.wire.kinds.evaluate import EvaluateParams
from muster.wire.specs import Direction
from muster.wire.tasks.lm_eval import LmEvalMean, LmEvalResult
from muster_workers.interfaces.plans import MOST_WARNINGS
from muster_workers.interfaces.task_metrics import OWN_COLUMNS
from muster_workers.metrics.intervals import Estimate
from muster_workers.tasks.lm_eval import answers
from muster_workers.tasks.lm_eval.harness import Harness, seed_as_lm_eval
from muster_workers.tasks.lm_eval.intervals import estimate_by, estimate_of_aggregation
from muster_workers.tasks.lm_eval.metrics import Means
from muster_workers.tasks.lm_eval.requests import GENERATE

_NO_MATCH = "[invalid]"
"""What lm-eval's filters give where they find nothing."""
_ANSWER = {"prediction": pa.string(), "label": pa.string(), "correct": pa.bool_()}
_TAKEN = {*OWN_COLUMNS, *_ANSWER, "task", "doc_id", "prompt", "output", "finish_reason", "continuations"}
_TAKEN |= {"log_likelihoods"}

_Key = tuple[str, str]
"""A metric and a filter."""


class Scoring:
    """The scores of a job. `responses` has those of each request by task and `doc_id`, in the predictions' order."""

    def __init__(
        self, harness: Harness, responses: Mapping[str, Mapping[int, list[Any]]], params: EvaluateParams
    ) -> None:
        self.result = LmEvalResult(tasks={name: harness.facts(name) for name in sorted(harness.tasks)}, means={})
        self.not_extracted = 0
        self.warnings: list[str] = []
        self.directions: dict[str, Direction] = {}
        self._harness = harness
        self._params = params
        self._aggregated: dict[str, dict[str, Any]] = {}
        """As lm-eval's groups take them."""
        self._values: dict[str, float] = {}
        self._other_estimates: dict[str, Estimate] = {}
        tables = []
        seed_as_lm_eval()
        for name, own in responses.items():
            with harness.running(f"Scoring {name}"):
                tables.append(self._score(name, own))
        of_tasks, self._values = self._values, {}
        for name, group in harness.groups.items():
            with harness.running(f"Aggregating {name}"):
                self._aggregate(name, group)
        table = pa.concat_tables(tables, promote_options="default")
        self.columns = table.drop_columns("task")
        means = Means(table)
        self.estimates = {
            name: estimate_by(value, means.of(self.result.means[name]), params)
            if name in self.result.means
            else self._other_estimates.get(name, estimate_by(value, None, params))
            for name, value in (self._values | of_tasks).items()
        }
        del self.warnings[MOST_WARNINGS:]

    def _score(self, name: str, responses: Mapping[int, list[Any]]) -> pa.Table:
        task, built = self._harness.tasks[name], self._harness.documents(name)
        documents = [built[doc_id] for doc_id in responses]
        for instances, own in zip(documents, responses.values(), strict=True):
            for instance, repeats in zip(instances, own, strict=True):
                instance.resps = [tuple(each) if isinstance(each, list) else each for each in repeats]
        task.instances[:] = [each for each in task.instances if each.doc_id in responses]  # Some may be skipped.
        task.apply_filters()
        items = self._items(task, documents)
        self._aggregated[name] = {"sample_len": max(map(len, items.values()), default=0)}
        columns, verdict = {}, None
        for key, by_row in items.items():
            if all(isinstance(each, Real | np.bool_) for each in by_row.values()):
                columns[_column(key)] = [float(by_row[row]) if row in by_row else None for row in range(len(documents))]
            self._aggregate_task(name, key, list(by_row.values()), has_column=_column(key) in columns)
            is_share = _name(name, key) in self.result.means and set(by_row.values()) <= {0, 1}
            if verdict is None and is_share and task.higher_is_better().get(key[0]) is not False:
                verdict = key
        shown = verdict or ("", next(iter(documents[0][0].filtered_resps)))
        shown_answers = [self._answer(task, instances, shown) for instances in documents]
        correct = columns[_column(verdict)] if verdict else [None] * len(documents)
        cells = (
            [name] * len(documents),
            *zip(*shown_answers, strict=True),
            [None if c is None else c == 1 for c in correct],
        )
        schema = pa.schema({"task": pa.string()} | _ANSWER | dict.fromkeys(columns, pa.float64()))
        return pa.table([*map(list, cells), *columns.values()], schema=schema)

    def _items(self, task: Any, documents: list[list[Any]]) -> dict[_Key, dict[int, Any]]:
        """Return what each metric makes of each document, by the document's row."""
        items: dict[_Key, dict[int, Any]] = defaultdict(dict)
        for filter_name in documents[0][0].filtered_resps:
            for row, instances in enumerate(documents):
                filtered = [each.filtered_resps[filter_name] for each in instances]
                for metric, item in task.process_results(instances[0].doc, filtered).items():
                    items[metric, filter_name][row] = item
                self._harness.data.beat()
        return items

    def _aggregate_task(self, task: str, key: _Key, items: list[Any], *, has_column: bool) -> None:
        aggregation, name = self._harness.tasks[task].aggregation().get(key[0], mean), _name(task, key)
        value = self._aggregated[task][",".join(key)] = aggregation(items)
        if not isinstance(value, Real):
            self.warnings.append(f"`{name}` is left out, since it is no number: {value!r:.200}")
            return
        self._values[name] = float(value)
        if (is_higher := self._harness.tasks[task].higher_is_better().get(key[0])) is not None:
            self.directions[name] = "higher" if is_higher else "lower"
        if aggregation is mean and has_column:
            self.result.means[name] = LmEvalMean(column=_column(key), tasks=[task])
        else:
            self._other_estimates[name] = estimate_of_aggregation(float(value), aggregation, items, self._params)

    def _aggregate(self, name: str, group: Any) -> None:
        by_size = {each.metric: each.weight_by_size for each in group.aggregate_metric_list or ()}
        members = [task.task_name for task in group.get_all_tasks()]
        for joined, value in group.aggregate(self._aggregated).items():
            metric, _, filter_name = joined.rpartition(",")
            if metric not in by_size:
                continue
            key = metric, filter_name
            self._values[_name(name, key)] = float(value)
            tasks = [task for task in members if joined in self._aggregated.get(task, ())]
            if len(ways := {self.directions.get(_name(task, key)) for task in tasks}) == 1 and (way := ways.pop()):
                self.directions[_name(name, key)] = way
            if all(_name(task, key) in self.result.means for task in tasks):
                own = LmEvalMean(column=_column(key), tasks=tasks, weight_by_size=by_size[metric])
                self.result.means[_name(name, key)] = own

    def _answer(self, task: Any, instances: list[Any], shown: _Key) -> tuple[str | None, str | None]:
        """Return a document's prediction and label, as the metric that judges it sees them."""
        doc, (metric, filter_name) = instances[0].doc, shown
        filtered = [each.filtered_resps[filter_name] for each in instances]
        if task.OUTPUT_TYPE == "multiple_choice":
            choices = task.doc_to_choice(doc)
            return answers.chosen(choices, filtered, metric), answers.named(choices, answers.right_choice(task, doc))
        if instances[0].request_type != GENERATE:
            return None, answers.as_text(instances[0].args[1]) if len(instances[0].args) > 1 else None
        self.not_extracted += (
            filtered[0].count(_NO_MATCH) if isinstance(filtered[0], list) else filtered[0] == _NO_MATCH
        )
        gold = task.doc_to_target(doc)
        label = answers.named(task.doc_to_choice(doc), gold) if task.config.doc_to_choice else None
        return answers.as_text(filtered[0]), label or answers.as_text(gold)


def _column(key: _Key) -> str:
    name = _name("", key)[1:]
    return f"metric {name}" if name in _TAKEN or name.startswith("#") else name


def _name(task: str, key: _Key) -> str:
    metric, filter_name = key
    return f"{task}/{metric}" + ("" if filter_name == "none" else f",{filter_name}")
