"""The `mxtensor` layout, which holds any packed tensor exactly. docs/layouts.md specifies it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from mxtensor._checkpoint.entries import DTYPES_BY_NAME, Entry, Form, dtype_name
from mxtensor._checkpoint.files.containers import parse_json
from mxtensor._checkpoint.schemes.base import Field, Fields, Layout, Modules, Stored
from mxtensor._formats import FP8_FORMATS, Format, resolve_rule, takes_static_scale
from mxtensor._layouts import TILES

# A file states the first version that knows all of its formats, so that older releases read what they can.
FIRST_VERSION = 1
VERSION = 2
FP8_VERSION = 2
SINCE_VERSION = dict.fromkeys(FP8_FORMATS, FP8_VERSION)
WITH_CACHE = {"quant_method": "mxtensor", "version": FP8_VERSION, "kv_cache": "fp8"}  # Settings, with KV scales.
LEAVES = {"data": "qdata", "scale": "block_scale"}  # Other parts are stored under their own names.


class Native(Layout):
    name = method = "mxtensor"
    holds_cache = True

    def fields(self, name: str, form: Form) -> Fields:
        assert form.format is not None
        parts = form.parts()
        if form.has_tiles:
            parts["scale"] = Form(TILES.scale_shape(form.format, form.rows, form.length), parts["scale"].dtype)
        if not form.format.scale.bits:
            del parts["scale"]
        return {role: Field(f"{name}.{LEAVES.get(role, role)}", part) for role, part in parts.items()}

    def check(self, name: str, form: Form) -> None:
        """It holds them all."""

    def describe(self, modules: Modules) -> dict[str, Any]:
        if modules.cache is not None:
            return dict(WITH_CACHE)
        return {"quant_method": self.method, "version": _version(modules.packed)}

    def metadata(self, forms: Mapping[str, Form]) -> dict[str, str]:
        tensors = {
            name: {
                "format": form.format.name,
                "shape": form.shape,
                "axis": form.axis,
                "dtype": dtype_name(form.dtype),
                "scale_rule": form.scale_rule or form.format.default_rule,
                "activations": form.activations and form.activations.name,
            }
            for name, form in forms.items()
            if form.format is not None
        }
        record = {"version": _version((form.format, form.activations) for form in forms.values()), "tensors": tensors}
        return {"format": "pt", "mxtensor": json.dumps(record, separators=(",", ":"))}

    def read(self, stored: Stored) -> dict[str, Entry]:
        texts = dict.fromkeys(metadata["mxtensor"] for metadata in stored.metadata if "mxtensor" in metadata)
        records = [parse_json(text, f"the mxtensor metadata of {stored.path}") for text in texts]
        for version in [stored.settings.get("version", VERSION), *(record["version"] for record in records)]:
            check_version(version, stored.path)
        tensors = {name: facts for record in records for name, facts in record["tensors"].items()}
        return {name: self.entry(stored, name, _form(stored, name, facts)) for name, facts in tensors.items()}


def _version(recipes: Iterable[tuple[Any, Any]]) -> int:
    return max(
        (SINCE_VERSION.get(format, FIRST_VERSION) for recipe in recipes for format in recipe), default=FIRST_VERSION
    )


def check_version(version: object, origin: object) -> None:
    if version not in range(FIRST_VERSION, VERSION + 1):
        raise ValueError(
            f"{origin} has version {version!r} of the mxtensor layout, and this release reads up to {VERSION}; "
            "upgrade mxtensor"
        )


def _form(stored: Stored, name: str, facts: Mapping[str, Any]) -> Form:
    try:
        format, shape, axis = Format.named(facts["format"]), tuple(facts["shape"]), facts["axis"]
        activations = None if facts["activations"] is None else Format.named(facts["activations"])
        rule = resolve_rule(format, facts["scale_rule"])
        if not all(type(number) is int and number >= 0 for number in (*shape, axis)) or axis >= len(shape):
            raise ValueError(f"axis {axis} and shape {shape} do not describe a tensor")
    except ValueError as error:
        raise ValueError(f"cannot read {name} in {stored.path}: {error}") from None
    static_input = takes_static_scale(activations) and f"{name}.input_scale" in stored.unclaimed
    form = Form(shape, DTYPES_BY_NAME[facts["dtype"]], format, axis, activations, static_input, rule)
    scale = stored.unclaimed.get(f"{name}.{LEAVES['scale']}")
    by_row = form.has_tiles and scale is not None and scale.form.shape == form.parts()["scale"].shape
    return form._replace(cuts_tiles=by_row and form.rows[-1] > 1)
