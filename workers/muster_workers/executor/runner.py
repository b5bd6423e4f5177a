"""Runs one attempt at a job on one rank."""

import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from muster.wire.kinds import KINDS
from muster_workers.base.blocks import Block, Text
from muster_workers.base.launching import Launcher
from muster_workers.base.messages import Assignment, ExecutorSettings, Outcome
from muster_workers.base.meter import Meter
from muster_workers.base.termination import Termination
from muster_workers.data.inputs import Inputs
from muster_workers.data.node_cache import NodeCache
from muster_workers.distributed import rendezvous
from muster_workers.distributed.group import Group
from muster_workers.executor.devices import usable_devices
from muster_workers.interfaces.context import RankContext
from muster_workers.interfaces.kind import Kind
from muster_workers.models.cache import ModelCache
from muster_workers.storage import open_storage


class Runner:
    """Runs one job after another, for as long as its executor lives."""

    def __init__(self, settings: ExecutorSettings) -> None:
        self._settings = settings
        self._devices = usable_devices(settings.devices)
        self._models = ModelCache(settings.model_cache_bytes)
        self._group: Group | None = None
        # The previous job's rendezvous stays open too, since a peer may not have left that group yet.
        self._rendezvous: deque[rendezvous.Rendezvous] = deque(maxlen=2)

    def prepare(self, kind: str) -> None:
        # The previous group is closed here, since at the end of `run` a peer would take the closed connection for a
        # fault.
        self.close()
        _implementation_of(kind)

    def host(self, address: str | None) -> str:
        """On rank 0, open the next job's rendezvous and return its URI. A gang on one node needs no `address`."""
        Path(self._settings.folder).mkdir(exist_ok=True)
        self._rendezvous.append(
            rendezvous.host_across_nodes(address) if address else rendezvous.host_on_this_node(self._settings.folder)
        )
        return self._rendezvous[-1].uri

    def run(
        self, assignment: Assignment, rendezvous_uri: str, meter: Meter, termination: Termination, python: str
    ) -> Outcome:
        """Run the attempt. Every rank calls this after `prepare`, and only rank 0's outcome has the result."""
        settings = self._settings
        torch.set_num_threads(settings.threads)
        store = rendezvous.join(rendezvous_uri)
        # A program's supervisor stays off the GPU, where its context would take memory from the program.
        device = torch.device("cpu") if KINDS[assignment.kind].runs_a_program else self._devices[0]
        group = self._group = Group(store, settings.rank, settings.size, device, meter)
        with ExitStack() as cleanup:
            context = RankContext(
                assignment=assignment,
                group=group,
                devices=self._devices,
                storage=open_storage(assignment.store),
                inputs=Inputs(assignment, group.key_values, meter, cleanup),
                meter=meter,
                models=self._models,
                node_cache=NodeCache(settings.node_cache, settings.node_cache_bytes),
                launcher=Launcher(settings.fork_server, meter.beat),
                python=python,
                termination=termination,
            )
            params = KINDS[assignment.kind].params.model_validate(assignment.params)
            output = _implementation_of(assignment.kind)(params, context).run()
            if output is None:
                return Outcome()
            report = list(_blocks_until_error(output.report))
        result = output.result.model_dump(mode="json")
        return Outcome(result, context.artifacts, output.error, report, context.artifact_lists)

    def close(self) -> None:
        if self._group:
            self._group.close()
            self._group = None


def _implementation_of(kind: str) -> type[Kind[Any]]:
    """Import the kind only now, so that a rank loads no library that its jobs do not need."""
    implementation: type[Kind[Any]] = resolve_name(KINDS[kind].implementation)
    return implementation


def _blocks_until_error(report: Iterable[Block]) -> Iterator[Block]:
    try:
        yield from report
    except Exception:  # the work is done, so a broken report must not cost the result
        yield Text("The rest of this report could not be made", traceback.format_exc())
