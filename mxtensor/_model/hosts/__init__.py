"""What each library of models adds to a plain module: how it builds, names, describes and finishes one."""

import sys

from torch import nn

from mxtensor._model.hosts.plain import Host
from mxtensor._model.hosts.transformers import TransformersHost

# Each host's models, by the module and name of their base class. Asking imports no library.
HOSTS = {("transformers.modeling_utils", "PreTrainedModel"): TransformersHost}


def host_of(model: nn.Module) -> Host:
    hosts = (
        host for (module, base), host in HOSTS.items() if isinstance(model, getattr(sys.modules.get(module), base, ()))
    )
    return next(hosts, Host)(model)
