"""What layouts have in common. Each lists the stored parts of a packed weight, and that serves both directions."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mxtensor._checkpoint.entries import Entry, Form, canonical_parts, check_finite, dtype_name
from mxtensor._checkpoint.schemes.groups import Groups
from mxtensor._formats import FP8_FORMATS, MXFP4, MXFP8, NVFP4, Format, takes_static_scale
from mxtensor._layouts import TILES
from mxtensor._model.families import STORED_EXPERTS
from mxtensor._tensor import BlockScaledTensor
from mxtensor._tensor.base import Parts

OWN_LAYOUT = "write --to mxtensor"
INPUT_SCALES = ("input_scale", "input_global_scale", "activation_scale")


class Field(NamedTuple):
    """One stored part of a packed weight."""

    name: str
    form: Form


Fields = dict[str, Field]  # By the name of the part in `Parts`.


class Recipe(NamedTuple):
    format: Format
    activations: Format | None


class Scheme(NamedTuple):
    """A recipe, and whether its activations have a calibrated scale."""

    format: Format
    activations: Format | None
    is_static: bool = False


# The scales of an FP8 KV cache: by attention layer, and by "k", "v" or "q", one for all heads or one for each.
# Servers take 1 for a scale that is absent.
CacheScales = dict[str, dict[str, list[float]]]


class Modules(NamedTuple):
    """The layers of a model, as configuration files name them."""

    packed: dict[Recipe, list[str]]
    unusual: list[str]  # The packed ones that are not linear layers or experts.
    dense: list[str]  # A name that ends in ".*" stands for all that is in a module.
    static: Collection[str] = ()  # The packed ones whose activations have a calibrated scale.
    cache: CacheScales | None = None
    heads: Sequence[str] = ()  # The packed output heads, which servers do not build as linear layers.

    def groups(self) -> dict[str, tuple[Scheme, list[str]]]:
        """The packed layers, as `config_groups` divides and names them."""
        schemes: dict[Scheme, list[str]] = {}
        for recipe, layers in self.packed.items():
            for layer in layers:
                schemes.setdefault(Scheme(*recipe, layer in self.static), []).append(layer)
        return {f"group_{index}": group for index, group in enumerate(schemes.items())}


@dataclass
class Stored:
    """A checkpoint's tensors as the files have them. Readers claim those that form packed weights."""

    path: Path
    unclaimed: dict[str, Entry]
    metadata: list[dict[str, str]]
    settings: dict[str, Any]
    dtype: torch.dtype
    keeps_fp8: bool = False  # Whether other tools' FP8 weights stay packed.
    notes: list[str] = field(default_factory=list)

    @cached_property
    def groups(self) -> Groups:
        return Groups(self.settings)

    def ending(self, suffix: str) -> Iterator[str]:
        """What comes before `suffix` in each unclaimed name that ends with it."""
        return iter([name.removesuffix(suffix) for name in self.unclaimed if name.endswith(suffix)])

    def claim(self, name: str, owner: str) -> Entry:
        if name not in self.unclaimed:
            raise ValueError(f"{self.path} lacks {name}, which {owner} needs; download it again")
        return self.unclaimed.pop(name)

    def claim_field(self, wanted: Field, owner: str) -> Entry:
        entry = self.claim(wanted.name, owner)
        found, expected = entry.form, wanted.form
        if expected.dtype.itemsize == 1:  # Writers differ on whether bytes keep their dtype.
            same_kind = found.dtype in (expected.dtype, torch.uint8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
        else:
            same_kind = found.dtype.is_floating_point and found.dtype.itemsize > 1
        if not same_kind or (found.shape != expected.shape and not found.values == expected.values == 1):
            raise ValueError(
                f"{wanted.name} in {self.path} is {dtype_name(found.dtype)} of shape {found.shape}, but {owner} needs "
                f"{dtype_name(expected.dtype)} of shape {expected.shape}; it is damaged, or of another scheme"
            )
        return entry

    def unknown_scheme(self, where: str, scheme: object) -> ValueError:
        return ValueError(
            f"{where} of {self.path} uses a scheme that mxtensor cannot read ({scheme}); start from the original model"
        )


class Layout:
    """On its own, the layout of dense checkpoints."""

    name: ClassVar[str] = "dense"
    method: ClassVar[str] = ""  # The `quant_method` in config.json.
    formats: ClassVar[tuple[Format, ...]] = ()
    model_type: ClassVar[str | None] = None  # If it is for one family only.
    # Whether weights are stored (out, in) whichever way the model holds them, in whole blocks.
    inputs_last: ClassVar[bool] = False
    splits_experts: ClassVar[bool] = False
    joins_experts: ClassVar[bool] = False
    divides: ClassVar[bool] = False  # Whether NVFP4's global scales are stored as their reciprocals.
    holds_cache: ClassVar[bool] = False  # Whether it has a place for the scales of a KV cache.

    def read(self, stored: Stored) -> dict[str, Entry]:
        """Claims the packed weights."""
        return {}

    def fp8_activations(self, stored: Stored, module: str, format: Format) -> Format | None:
        """The activations of a layer whose weight is in an FP8 format, where it has no static scale for them."""
        return None

    def has_static_fp8_inputs(self, stored: Stored, module: str) -> bool:
        """Whether such a layer's scheme uses an input scale, if one is stored."""
        return stored.settings.get("activation_scheme") != "dynamic"

    def puts_inputs_last(self, entry: Entry) -> bool:
        """Whether a weight that was read is (out, in), whichever way its model has it. Other tools' FP8 is not."""
        return self.inputs_last and entry.form.format is not None and entry.decoded is None

    def fields(self, name: str, form: Form) -> Fields:
        raise NotImplementedError

    def cache_entries(self, cache: CacheScales) -> dict[str, Entry]:
        return {
            f"{cache_module(layer)}.{role}_scale": Entry.of_scales(values, (len(values),))
            for layer, roles in cache.items()
            for role, values in roles.items()
        }

    def describe(self, modules: Modules) -> dict[str, Any]:
        """The `quantization_config` for config.json."""
        raise NotImplementedError

    def extra_files(self, modules: Modules) -> dict[str, Any]:
        return {}

    def remarks(self, modules: Modules) -> list[str]:
        return []

    def metadata(self, forms: Mapping[str, Form]) -> dict[str, str]:
        """For the header of a shard with these tensors."""
        return {"format": "pt"}

    def leaves_dense(self, name: str, is_experts: bool) -> str | None:
        """Why a weight is of a kind that this layout never packs, if it is."""
        return None

    def serves_input_scale(self, form: Form, is_expert: bool) -> bool:
        """Whether its readers can use a calibrated scale for a weight's activations, where they take dynamic ones."""
        return True

    def check(self, name: str, form: Form) -> None:
        """Raises if the layout cannot hold this packed weight."""
        assert form.format is not None
        if form.format not in self.formats:
            known = ", ".join(map(str, self.formats))
            raise ValueError(f"{self.name} stores {known}, but {name} is {form.format}; choose one, or {OWN_LAYOUT}")
        if form.length % form.format.padding:
            raise ValueError(
                f"{self.name} stores whole blocks of {form.format.block}, but {name} has {form.length} inputs; "
                f"exclude it, or {OWN_LAYOUT}"
            )

    def encode(self, name: str, q: BlockScaledTensor) -> Iterator[tuple[str, Tensor]]:
        check_finite(name, q)
        whole = Form.of(q)
        parts = canonical_parts(q)._asdict()
        if whole.has_tiles:
            parts["scale"] = TILES.pack(q.format, parts["scale"])
        for role, (stored, form) in self.fields(name, whole).items():
            part = parts[role]
            if part.is_floating_point() and form.values != part.numel():
                if part.numel() and part.min() != part.max():
                    raise ValueError(
                        f"{self.name} stores one {role} for a matrix, but that of {name} varies by row; {OWN_LAYOUT}"
                    )
                part = part.max() if part.numel() else part.new_ones(())
            part = part.reciprocal() if self._inverts(role, whole) else part
            yield stored, part.contiguous().view(form.dtype).reshape(form.shape)

    def _inverts(self, role: str, form: Form) -> bool:
        format = {"global_scale": form.format, "input_scale": form.activations}.get(role)
        return self.divides and format is not None and format.has_global_scale

    def entry(self, stored: Stored, name: str, form: Form, input_scale: float | None = None) -> Entry:
        """Claims and checks the parts of one packed weight. `input_scale` replaces the stored one."""
        parts = {role: stored.claim_field(wanted, name) for role, wanted in self.fields(name, form).items()}

        def read() -> Tensor:
            tensors = {role: part.read() for role, part in parts.items()}
            for role in parts:
                if self._inverts(role, form):
                    tensors[role] = tensors[role].float().reciprocal()
            if input_scale is not None:
                tensors["input_scale"] = torch.tensor(input_scale, dtype=torch.float32, device="cpu")
            return decode(f"{name} in {stored.path}", form, **tensors)

        return Entry(form, read, tuple(name for part in parts.values() for name in part.stored))


def decode(
    name: str,
    form: Form,
    data: Tensor,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
) -> BlockScaledTensor:
    """A packed tensor from canonical bytes, and multipliers for the whole, for each matrix or for each row."""
    parts = form.parts()
    data = data.view(torch.uint8).reshape(parts["data"].shape)
    scale = parts["scale"].blank() if scale is None else _block_scales(name, form, scale)
    per_row = [None if part is None else _for_each_row(name, part, form.rows) for part in (global_scale, input_scale)]
    if per_row[0] is not None and (zero := per_row[0] == 0).any():  # Other tools give an all-zero weight no scale.
        data = data if scale.numel() else data.masked_fill(zero, 0)
        scale, per_row[0] = scale.masked_fill(zero, 0), per_row[0].masked_fill(zero, 1)
    for role, part in zip(("global scale", "input scale"), per_row, strict=True):
        if part is not None and not (part.isfinite() & (part > 0)).all():
            raise ValueError(f"the {role} of {name} is not positive and finite; the checkpoint is damaged")
    q = form.wrap(Parts(data, scale, *per_row).map(Tensor.contiguous))
    check_finite(name, q)
    return q


def _block_scales(name: str, form: Form, scale: Tensor) -> Tensor:
    assert form.format is not None
    if form.format.scale.is_coded:
        return scale.view(torch.uint8).reshape(form.parts()["scale"].shape)
    scale = scale.float()
    if not (scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"a scale of {name} is negative or not finite; the checkpoint is damaged")
    if not form.has_tiles:
        return scale
    grid = TILES.scale_shape(form.format, form.rows, form.length)
    return TILES.unpack(form.format, scale.reshape(grid), form.rows, form.length)


def _for_each_row(name: str, values: Tensor, rows: tuple[int, ...]) -> Tensor:
    if values.shape in (rows, (*rows, 1)):
        return values.float().reshape(*rows, 1)
    if values.numel() not in (1, math.prod(rows[:-1])):
        raise ValueError(f"a scale of {name} needs one value for each matrix; the file is damaged")
    return values.float().reshape(() if values.numel() == 1 else (*rows[:-1], 1, 1)).expand(*rows, 1)


class LinearLayout(Layout):
    """A layout of linear layers only: each weight is a matrix, whose parts are named after its module."""

    inputs_last = True
    splits_experts = True
    packed_name: ClassVar[str] = "weight"  # Of 4-bit elements; 8-bit ones are always `weight`.
    global_name: ClassVar[str] = ""
    input_name: ClassVar[str] = ""
    scalar: ClassVar[tuple[int, ...]] = ()

    def activations(self, stored: Stored, modules: Mapping[str, Format]) -> dict[str, Format | None]:
        """Checks the settings, and finds in them each packed module's activation format."""
        raise NotImplementedError

    def fields(self, name: str, form: Form) -> Fields:
        format, module = form.format, name.removesuffix(".weight")
        assert format is not None
        parts = form.parts()
        scalar = Form(self.scalar, torch.float32)
        inputs = {"input_scale": Field(self._input_name(module, form.activations), scalar)} if form.static_input else {}
        if format in FP8_FORMATS:
            scale = Field(f"{module}.weight_scale", Form(self.fp8_scale_shape(form), torch.float32))
            data = Field(name, parts["data"]._replace(dtype=format.element.dtype))
            return {"data": data, "scale" if format.scale.bits else "global_scale": scale, **inputs}
        scale_dtype = format.scale.dtype if format.has_global_scale else torch.uint8
        data_name = self.packed_name if format.element.bits == 4 else "weight"
        fields = {
            "data": Field(f"{module}.{data_name}", parts["data"]._replace(dtype=format.element.dtype)),
            "scale": Field(f"{module}.weight_scale", parts["scale"]._replace(dtype=scale_dtype)),
            "global_scale": Field(f"{module}.{self.global_name}", scalar),
            **inputs,
        }
        return {role: fields[role] for role in parts}

    def fp8_scale_shape(self, form: Form) -> tuple[int, ...]:
        assert form.format is not None
        if form.format.scale.bits:
            return TILES.scale_shape(form.format, form.rows, form.length)
        return (*form.rows, 1) if form.format.outer_scale == "row" else self.scalar

    def _input_name(self, module: str, activations: Format | None) -> str:
        return f"{module}.{'input_scale' if activations in FP8_FORMATS else self.input_name}"

    def puts_inputs_last(self, entry: Entry) -> bool:
        return super().puts_inputs_last(entry) and len(entry.form.shape) == 2

    def leaves_dense(self, name: str, is_experts: bool) -> str | None:
        return None if is_experts or name.endswith(".weight") else "this layout packs only the weights of named layers"

    def check(self, name: str, form: Form) -> None:
        super().check(name, form)
        if len(form.shape) != 2 or not name.endswith(".weight"):
            raise ValueError(
                f"{self.name} stores the weights of named layers, unlike {name}; exclude it, or {OWN_LAYOUT}"
            )
        if form.activations not in (None, *self.formats):
            raise ValueError(f"{self.name} cannot describe the {form.activations} activations of {name}; {OWN_LAYOUT}")
        if form.cuts_tiles:
            raise ValueError(
                f"{self.name} stores one scale for each tile of a layer, but {name} starts inside a tile; "
                f"choose fp8 for it, or {OWN_LAYOUT}"
            )
        if form.activations is not None and form.activations.has_global_scale and not form.static_input:
            raise ValueError(
                f"{self.name} needs a calibrated scale for the {form.activations} activations of {name}; "
                f"give calibration data (--calibration self needs no file), or {OWN_LAYOUT}"
            )

    def read(self, stored: Stored) -> dict[str, Entry]:
        forms = {module: form for module in stored.ending(".weight_scale") if (form := self._form(stored, module))}
        coded = {module: form.format for module, form in forms.items() if form.format and form.format.scale.is_coded}
        for module, activations in self.activations(stored, coded).items():
            own = stored.groups.own_recipe(module)
            forms[module] = forms[module]._replace(activations=own[1] if own else activations)
        scales = self._input_scales(stored, forms)
        entries = {}
        for module, form in forms.items():
            entry = self.entry(
                stored, f"{module}.weight", form._replace(static_input=module in scales), scales.get(module)
            )
            entries[f"{module}.weight"] = entry
            for leaf in ("weight_shape", *INPUT_SCALES):  # Its scheme has no use for any that is left.
                stored.unclaimed.pop(f"{module}.{leaf}", None)
        for module in stored.ending(".weight"):
            if stored.unclaimed[f"{module}.weight"].form.dtype == torch.uint8:
                stored.claim(f"{module}.weight_scale", f"{module}.weight")
                raise stored.unknown_scheme(module, "4-bit elements whose scales are not one byte a block")
        return entries

    def _form(self, stored: Stored, module: str) -> Form | None:
        """The weight that a module's tensors make, if they are block-scaled or FP8 of our own."""
        scale = stored.unclaimed[f"{module}.weight_scale"].form
        data = stored.unclaimed.get(f"{module}.{self.packed_name}") or stored.unclaimed.get(f"{module}.weight")
        if data is None or len(data.form.shape) != 2:
            return None
        rows, width = data.form.shape
        if scale.dtype.itemsize != 1:
            own = stored.groups.own_recipe(module)
            return Form((rows, width), stored.dtype, own[0], 1, own[1]) if own and own[0] in FP8_FORMATS else None
        if data.form.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
            two_level = scale.dtype == torch.float8_e4m3fn or f"{module}.{self.global_name}" in stored.unclaimed
            return Form((rows, 2 * width), stored.dtype, NVFP4 if two_level else MXFP4, 1)
        return Form((rows, width), stored.dtype, MXFP8, 1) if data.form.dtype == torch.float8_e4m3fn else None

    def _input_scales(self, stored: Stored, forms: Mapping[str, Form]) -> dict[str, float]:
        """The static scales that the layers' schemes use. An expert that calibration never reached may have none."""
        names = {
            module: self._input_name(module, form.activations)
            for module, form in forms.items()
            if takes_static_scale(form.activations)
            and (form.activations not in FP8_FORMATS or self.has_static_fp8_inputs(stored, module))
        }
        calibrated = {like_of(module) for module, name in names.items() if name in stored.unclaimed}
        scales = {}
        for module, name in names.items():
            if name in stored.unclaimed:
                scale = stored.unclaimed[name].read().float()
                scale = scale.reciprocal() if self._inverts("input_scale", forms[module]) else scale
                scales[module] = float(scale) if scale.numel() == 1 else math.nan
            elif like_of(module) in calibrated and STORED_EXPERTS.search(module):
                stored.unclaimed[name] = Entry.of_scales([1.0], self.scalar)  # For `entry` to claim.
                scales[module] = math.nan
        return usable_scales(scales, stored.notes)


def cache_module(layer: str) -> str:
    """Where an attention layer's KV scales lie. vLLM keeps them in a child `attn`, and adds that to any other name."""
    return f"{layer}.attn" if layer.endswith(".attn") else layer


def like_of(module: str) -> str:
    """What the same layer of all of a block's experts has in common."""
    return re.sub(r"\.\d+(?=(\.\D[^.]*)?$)", ".*", module)


def usable_scales(scales: Mapping[str, float], notes: list[str]) -> dict[str, float]:
    """Static activation scales. Calibration leaves zero, infinity or NaN for an expert that it never reached."""
    usable = {module: scale for module, scale in scales.items() if 0 < scale < math.inf}
    like = {module: like_of(module) for module in scales}
    largest = {like[module]: usable[module] for module in sorted(usable, key=usable.__getitem__)}
    for module in [module for module in scales if module not in usable]:
        usable[module] = scale = largest.get(like[module]) or max(largest.values(), default=1.0)
        notes.append(
            f"calibration left {module} no usable input scale, so it takes the largest among its like, {scale:.3g}"
        )
    return usable


def usable_for_experts(name: str, scales: Entry, notes: list[str]) -> Entry:
    """The same for a stack's static scales, of which it has one, or one for each expert."""
    values = scales.read().float().flatten().tolist()
    experts = [name] if len(values) == 1 else [f"{name}.{expert}" for expert in range(len(values))]
    usable = usable_scales(dict(zip(experts, values, strict=True)), notes)
    return replace(Entry.of_scales([usable[expert] for expert in experts], (len(values),)), stored=scales.stored)
