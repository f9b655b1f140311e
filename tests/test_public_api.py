"""Whatever a public call returns has a public type, and the package lists its names without loading them."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules

import pytest
import torch

import mxtensor as mx
from tests.support.public import members, returned_values

INTEGRATIONS = [f"mxtensor.integrations.{module.name}" for module in iter_modules(mx.integrations.__path__)]
PUBLIC_TYPES = [value for value in (members(mx) | members(mx.training)).values() if inspect.isclass(value)]
OPAQUE = mx.training.Route  # Users only hand it back.


def is_private(cls):
    return cls.__module__.startswith("mxtensor.") and "._" in cls.__module__ and cls not in PUBLIC_TYPES


def fields(cls):
    names = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [] if cls is OPAQUE else [name for name in (*names, *getattr(cls, "_fields", ())) if name[0] != "_"]


def own_members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mxtensor")]
    return {name: value for base in reversed(ours) for name, value in vars(base).items() if name[0] != "_"}


def classes_in(hint):
    if inspect.isclass(hint):
        yield hint
    for argument in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(argument)


def declared_results(value):
    if inspect.isclass(value):
        yield from (typing.get_type_hints(value)[name] for name in fields(value))
        for member in own_members(value).values():
            yield from declared_results(member)
    elif isinstance(value, (property, cached_property)):
        yield from declared_results(getattr(value, "fget", None) or value.func)
    elif inspect.isfunction(function := inspect.unwrap(value)):
        yield typing.get_type_hints(function)["return"]


def types_within(value):
    yield type(value)
    if isinstance(value, dict):
        inner = value.values()
    elif type(value) in (list, tuple):
        inner = value
    else:
        properties = [name for name, member in own_members(type(value)).items() if isinstance(member, property)]
        inner = [getattr(value, name) for name in (*fields(type(value)), *properties)]
    for each in inner:
        if type(each) is not type(value) or not isinstance(value, torch.Tensor):
            yield from types_within(each)


@pytest.mark.parametrize("module", ["mxtensor", "mxtensor.training", *INTEGRATIONS])
def test_declared_results_have_public_types(module):
    for name, value in members(pytest.importorskip(module, exc_type=ImportError)).items():
        found = [cls for hint in declared_results(value) for cls in classes_in(hint)]
        assert not list(filter(is_private, found)), name


@pytest.mark.parametrize("module", ["mxtensor", "mxtensor.training", *INTEGRATIONS])
def test_functions_document_their_arguments(module):
    for name, value in members(pytest.importorskip(module, exc_type=ImportError)).items():
        if inspect.isfunction(value):
            quoted = re.findall(r"`(\w+)`", value.__doc__)
            listed = " ".join(re.findall(r"^ +([\w, ]+): ", value.__doc__, re.MULTILINE)).replace(",", "").split()
            assert set(inspect.signature(value).parameters) <= {*quoted, *listed}, name


def test_returned_values_have_public_types(tmp_path):
    found = set(types_within(returned_values(tmp_path)))
    assert not list(filter(is_private, found))
    assert found >= {mx.ConvertedWeight, mx.Element, mx.training.Recipe, mx.training.Route}


@pytest.mark.parametrize("name", ["mxtensor", "mxtensor.training"])
def test_dir_lists_the_public_names_and_no_others(name):
    module = import_module(name)
    assert {name for name in dir(module) if name[0] != "_"} - {"integrations"} == set(module.__all__)


def test_importing_and_listing_load_no_feature():
    program = """
import sys, torch
before = set(sys.modules)
import mxtensor
dir(mxtensor)
print(*set(sys.modules) - before)
"""
    loaded = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.split()
    heavy = (
        "mxtensor._checkpoint",
        "mxtensor.training",
        "mxtensor.integrations",
        "transformers",
        "triton",
        "torch._dynamo",
    )
    assert "mxtensor._tensor" in loaded
    assert not [name for name in loaded if name.startswith(heavy)]
