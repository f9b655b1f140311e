"""What each library of models adds to a plain module: how it builds, names, describes and finishes one."""

import sys

from torch import nn

from mxtensor._model.hosts.diffusers import DiffusersHost
from mxtensor._model.hosts.plain import Host
from mxtensor._model.hosts.transformers import TransformersHost

# Each host's models, by the module and name of their base class. Asking imports no library.
HOSTS: dict[tuple[str, str], type[Host]] = {
    ("transformers.modeling_utils", "PreTrainedModel"): TransformersHost,
    ("diffusers.models.modeling_utils", "ModelMixin"): DiffusersHost,
}


def _host_class(model: nn.Module) -> type[Host]:
    hosts = (
        host for (module, base), host in HOSTS.items() if isinstance(model, getattr(sys.modules.get(module), base, ()))
    )
    return next(hosts, Host)


def host_of(model: nn.Module) -> Host:
    return _host_class(model)(model)


def libraries_in(model: nn.Module) -> set[str]:
    """Those of the model, and of any that it wraps."""
    return {library for module in model.modules() if (library := _host_class(module).library)}
