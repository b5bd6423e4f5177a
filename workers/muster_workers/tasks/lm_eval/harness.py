"""Has lm-eval load a job's tasks and build their requests, in the order and with the seeds of `simple_evaluate`."""

import json
import os
import random
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import UndefinedError
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.tasks import TaskManager

from muster.wire.base import suggestion
from muster.wire.prompts import Prompt
from muster.wire.redaction import redact_uri
from muster.wire.task_params import TaskParams
from muster.wire.tasks.lm_eval import LmEvalArgs, LmEvalTask
from muster_workers.base.failures import BadInput, JobFailure, UserCodeFailed, blame, first_line
from muster_workers.hub.outages import raise_if_outage
from muster_workers.interfaces.context import RankContext
from muster_workers.tasks.lm_eval import catalog
from muster_workers.tasks.lm_eval.answers import stray_labels
from muster_workers.tasks.lm_eval.code_check import why_it_runs_code
from muster_workers.tasks.lm_eval.requests import deferred_chat
from muster_workers.tasks.lm_eval.task_data import TaskData, is_repository
from muster_workers.tasks.lm_eval.yaml_task import TASK_DATA, YamlTask

_YAML_SUFFIXES = (".yaml", ".yml")


class Harness:
    """A job's tasks, each with all its requests."""

    def __init__(self, params: TaskParams, rank: RankContext, commits: Mapping[str, str]) -> None:
        self.warnings: list[str] = []
        self.data = TaskData(params, rank.inputs, commits)
        self._params = params
        self._args: LmEvalArgs = params.parsed_task_args()
        self._rank = rank
        self._folder: Path | None = None
        selection = self._selection()
        self._check(selection)
        seed_as_lm_eval()
        with self.running(f"Loading {', '.join(selection.names):.200}"):
            loaded = self._load(selection)
        self.tasks: dict[str, Any] = loaded["tasks"]
        self.groups: dict[str, Any] = loaded["groups"]
        for name, task in self.tasks.items():
            with self.running(f"Building the prompts of {name}"):
                self._build(name, task)
        self.warnings += self.data.warnings

    @contextmanager
    def running(self, doing: str) -> Iterator[None]:
        """Run a task's code, in the folder of the user's YAML if there is one, and explain what it raises."""
        failure = UserCodeFailed if self._folder else BadInput
        with blame(failure, f"{doing} raised"), chdir(self._folder) if self._folder else nullcontext():
            try:
                yield
            except JobFailure:
                raise
            except ImportError as error:
                raise BadInput(
                    f"{doing} needs a package that is missing: {error}. Have it installed on the cluster; "
                    "or name it in `pip`, and set `task_args.confirm_run_unsafe_code`"
                ) from None
            except Exception as error:
                if self.data.given and isinstance(error, UndefinedError | KeyError):
                    raise BadInput(
                        f"{doing} raised {first_line(error)}. `task_args.datasets` must have the task's own columns"
                    ) from None
                raise_if_outage(error, "a task's dataset")
                raise
        self._rank.meter.beat()

    def documents(self, name: str) -> dict[int, list[Any]]:
        """Return the requests of each of a task's documents, by its `doc_id`."""
        found = defaultdict(list)
        for instance in self.tasks[name].instances:
            found[instance.doc_id].append(instance)
        return {doc_id: sorted(own, key=lambda each: each.idx) for doc_id, own in found.items()}

    def facts(self, name: str) -> LmEvalTask:
        task = self.tasks[name]
        return LmEvalTask(
            version=None if task.VERSION in (None, "Yaml") else str(task.VERSION),
            output_type=task.OUTPUT_TYPE,
            shots=task.config.num_fewshot,
            documents=len(task.task_docs if hasattr(task, "task_docs") else task.eval_docs),
            dataset_revision=getattr(task, "commit", None),
        )

    def _selection(self) -> catalog.Selection:
        beat = self._rank.meter.beat
        own, faults = catalog.names_in(self._own_files(), beat)
        if self._params.code and not own and not self._params.backend_spec.runs_user_code:
            cause = faults[0] if faults else "give a .yaml file, or a folder or a zip with some"
            raise BadInput(f"{redact_uri(self._params.code)} defines no task: {cause}")
        self.warnings += faults
        return catalog.select(self._args.tasks, catalog.built_in_names(self._rank.node_cache, beat) | own, faults)

    def _own_files(self) -> list[Path]:
        if not self._params.code:
            return []
        sys.dont_write_bytecode = True  # The folder belongs to the user.
        path = self._rank.inputs.code(self._params.code)
        if zipfile.is_zipfile(path):
            path = self._rank.inputs.unzipped(path)
        self._folder = path if path.is_dir() else path.parent
        if not path.is_dir():
            return [path] if path.suffix in _YAML_SUFFIXES else []
        files = (file for file in path.rglob("*") if file.suffix in _YAML_SUFFIXES)
        return [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]

    def _check(self, selection: catalog.Selection) -> None:
        tasks = {name: config for name, config in selection.configs.items() if not catalog.is_group(config)}
        for name in self._args.datasets:
            if name not in tasks:
                raise BadInput(
                    f"`task_args.datasets` names {name!r}, which is none of the job's single tasks"
                    + suggestion(name, tasks)
                )
            if "class" in tasks[name]:
                raise BadInput(f"The task {name} loads its data by itself, so `task_args.datasets` cannot replace it")
        for name, config in selection.configs.items():
            if config.get("doc_to_image") or config.get("doc_to_audio"):
                raise BadInput(f"The task {name} shows images or sounds to the model, and Muster sends only text")
            if not self._params.runs_user_code() and (why := why_it_runs_code(config)):
                raise BadInput(
                    f"The task {name} {why}. To allow that, set `task_args.confirm_run_unsafe_code`, "
                    "which needs the `code` scope"
                )
        if self._params.runs_user_code():  # The process ends with the job.
            os.environ.setdefault("HF_ALLOW_CODE_EVAL", "1")
            os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

    def _load(self, selection: catalog.Selection) -> Any:
        """Show lm-eval a folder that includes only the selected files, so that it need not index all the others."""
        tags = defaultdict(list)
        for tag, members in selection.tags.items():
            for member in members:
                tags[member].append(tag)
        with tempfile.TemporaryDirectory() as folder:
            for number, (name, path) in enumerate(selection.files.items()):
                lines, config = [f"include: {json.dumps(path, ensure_ascii=False)}"], selection.configs[name]
                if not catalog.is_group(config):
                    lines.append(f"tag: {json.dumps(tags[name], ensure_ascii=False)}")
                    if "class" not in config:
                        lines.append(f"class: !function {YamlTask.__module__}.{YamlTask.__name__}")
                Path(folder, f"{number}.yaml").write_text("\n".join(lines), encoding="utf-8")
            token = TASK_DATA.set(self.data)
            try:
                return TaskManager(include_path=folder, include_defaults=False).load(selection.names)
            finally:
                TASK_DATA.reset(token)

    def _build(self, name: str, task: Any) -> None:
        prompt, config = self._params.prompt or Prompt(), task.config
        if not isinstance(task, YamlTask) and is_repository(task.DATASET_PATH):
            self._rank.inputs.check(f"hf://datasets/{task.DATASET_PATH}")  # It may have come from the shared cache.
        if prompt.shots and config.num_fewshot == 0:
            self.warnings.append(f"The task {name} is defined without shots, so `prompt.shots` does not apply to it")
        else:
            task.set_config("num_fewshot", (config.num_fewshot or 0) if prompt.shots is None else prompt.shots)
        if config.num_fewshot and name in self.data.given and not len(task.fewshot_docs()):
            split = config.fewshot_config.split or config.training_split or config.validation_split
            raise BadInput(f"`task_args.datasets.{name}` needs the split {split!r}, from which the shots are drawn")
        if task.OUTPUT_TYPE == "generate_until" and self._params.generation and self._params.generation.n:
            task.set_config("repeats", self._params.generation.n)
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        task.build_all_requests(
            limit=self._params.limit,
            system_instruction=prompt.system,
            apply_chat_template=bool(prompt.chat),
            fewshot_as_multiturn=True,
            chat_template=deferred_chat if prompt.chat else None,
        )
        if stray := stray_labels(task):
            doc_id, label = next(iter(stray.items()))
            fault = f"{len(stray):,} label(s) of {name} mean no choice, such as {label!r:.80} in document {doc_id}"
            if name in self.data.given:
                raise BadInput(f"{fault}; give a choice's position as a whole number, counted from 0")
            self.warnings.append(f"{fault}, so those documents count as wrong")


def seed_as_lm_eval() -> None:
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    torch.manual_seed(DEFAULT_OTHER_SEED)
