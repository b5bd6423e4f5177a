"""Shows where a back end puts a model's weights as it loads them, before anything moves them."""

from contextlib import ExitStack

import torch

from muster.wire.models import ModelParams
from muster.wire.specs import Capability
from muster_workers.models.backend import backend_for
from muster_workers.models.pytorch.backend import LoadRequest
from tests.support.inputs import job_inputs


def devices_as_loaded(params, devices):
    with ExitStack() as cleanup:
        inputs = job_inputs(cleanup)
        backend = backend_for(ModelParams(**params), inputs)
        wanted = list(map(torch.device, devices))
        request = LoadRequest(Capability.LOG_LIKELIHOOD, None, backend.checkpoint, torch.float32, devices=wanted)
        return {str(each.device) for each in backend.load(request).module.parameters()}
