"""`convert` and `undo`. Both change only a module's `forward`, never its class or its parameters."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._formats import Format
from mxtensor._model.fused import sharing_sets
from mxtensor._model.readers import Readers, has_forward
from mxtensor._model.weights import Role, Use, Weight, find_weights, holds_experts
from mxtensor._quantization.choice import Filter, skip_reasons
from mxtensor._quantization.report import folded, format_sections, format_shape
from mxtensor.training import _gather, _reuse
from mxtensor.training._adapters import warn_of_adapters
from mxtensor.training._from_packed import drop_scales, start_from_packed
from mxtensor.training._intercept import BORROWED, FUSION, TARGETS, converted_forward, replicate
from mxtensor.training._recipe import Recipe, as_recipe, format_of
from mxtensor.training._recognition import recognize
from mxtensor.training._target import Target

LOOKED_UP = "an embedding is looked up, not multiplied"
IN_ATTENTION = "nn.MultiheadAttention multiplies inside one torch function; build attention from nn.Linear"
NO_FORWARD = "has no forward; call mxtensor.training.linear or grouped_mm where it is used"


@dataclass(repr=False)
class Report:
    """The shape of each converted weight, and the reason for each skipped one, by name.

    `from_packed` gives the format of each weight that was packed already, and so keeps its own.
    """

    recipe: Recipe
    converted: dict[str, tuple[int, ...]] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    from_packed: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"from_packed": {}} | state)  # Older pickles lack it.

    def __repr__(self) -> str:
        alike = folded(self.converted, lambda name: format_shape(self.converted[name]), each=False)
        rows = [(label, str(len(names)), str(shape)) for (label, shape), names in alike.items()]
        tables = [[("converted", "count", "shape"), *rows], [("skipped", "reason"), *self.skipped.items()]]
        own = ", ".join(dict.fromkeys(self.from_packed.values()))
        how = f"as they were packed ({own})" if own else f"with {self.recipe}"
        summary = f"{len(self.converted)} weights train {how}, {len(self.skipped)} skipped"
        return format_sections(tables, summary)  # type: ignore[arg-type]


class _LocalWeight(Weight):
    """Sharding is no obstacle here, as it is to packing, so a DTensor is judged by its local part."""

    @property
    def tensor(self) -> Tensor:
        return _compat.local_tensor(super().tensor)


def convert(
    model: nn.Module,
    recipe: str | Format | Recipe = "mxfp8",
    include: Filter = None,
    exclude: Filter = None,
    *,
    strict: bool = False,
) -> Report:
    """Makes the model's products with its weights follow `recipe`, and reports on each weight.

    Converting again changes the recipe of the weights that it takes, and leaves the others as they are.
    A `quantization_aware` recipe also takes packed weights, which become trainable and keep their formats and scales.
    The weights that such a model has dense stay so.

    Args:
        model: Any module. It is changed in place, and keeps its parameters.
        recipe: How each operand is quantized: a `Recipe`, or a format.
        include, exclude: The layers to take and to leave alone, as for `mxtensor.convert`.
        strict: Raise on a product that cannot be reached, which is otherwise reported or warned of. That happens here
            where it can be foreseen, before anything is changed, and else in the pass that makes the product.
    """
    _check_model(model)
    report = Report(as_recipe(recipe))
    served = format_of(report.recipe) if report.recipe.quantization_aware else None
    weights = find_weights(model) if served else trained_weights(model)
    report.skipped = skip_reasons([_LocalWeight(weight.uses) for weight in weights], include, exclude, served)
    readers = Readers(model)
    obstacles = _obstacles(model, [weight for weight in weights if weight.name not in report.skipped], readers)
    if strict:
        refuse_obstacles(obstacles)
    start_from_packed(model, report, include, exclude)
    wanted = [
        weight for weight in weights if weight.name not in report.skipped and weight.name not in report.from_packed
    ]
    chosen = [weight for weight in wanted if any(use.name not in obstacles for use in weight.uses)]
    drop_scales(model, chosen)
    peers = _peers(chosen, report.recipe)
    for weight in chosen:
        for use in weight.uses:
            if use.name not in obstacles:
                _install(use, Target(use.attribute, report.recipe, peers.get(weight.name, ()), strict), readers)
        report.converted[weight.name] = tuple(weight.tensor.shape)
    report.skipped |= {weight.name: obstacles[weight.name] for weight in wanted if weight.name not in report.converted}
    if report.recipe.quantization_aware:
        warn_of_adapters(model)
    _fuse(model)
    _gather.offer()
    _reuse.forget_weights()
    return report


def undo(model: nn.Module) -> list[str]:
    """Returns every converted layer of `model` to unquantized products, and lists their weights."""
    _check_model(model)
    names = drop_scales(model)
    for path, module in model.named_modules():
        if TARGETS in vars(module):
            names += [f"{path}.{target.attribute}".removeprefix(".") for target in getattr(module, TARGETS)]
            _unwrap(module)
    _reuse.forget_weights()
    return names


def trained_weights(model: nn.Module) -> list[Weight]:
    """`find_weights`, which also knows the stacks that only training can take."""
    return [Weight(tuple(map(_with_stacks, weight.uses))) for weight in find_weights(model)]


def _with_stacks(use: Use) -> Use:
    """Gate and up may be one parameter, (2, out, in) or (experts, 2, out, in), that is flattened for its product."""
    if use.role is not Role.UNKNOWN or "bias" in use.attribute or hasattr(use.module, "kernel_size"):
        return use
    if isinstance(use.module, nn.Linear) and use.attribute == "weight":
        return use._replace(role=Role.LINEAR)
    path = use.name.rpartition(".")[0]
    if getattr(use.module, use.attribute).dim() == 4 and holds_experts(path, use.module, use.attribute):
        return use._replace(role=Role.EXPERTS)
    return use


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}; for tensors use mxtensor.training.linear")


def _install(use: Use, target: Target, readers: Readers) -> None:
    _wrap(use.module)
    others = [other for other in vars(use.module)[TARGETS] if other.attribute != target.attribute]
    vars(use.module)[TARGETS] = (*others, target)
    for reader, path in readers.of(use):
        _wrap(reader)
        vars(reader)[BORROWED] = tuple(dict.fromkeys((*vars(reader).get(BORROWED, ()), path)))


def _fuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(FUSION, None)
        if (fusion := recognize(module)) is not None:
            _wrap(module)
            vars(module)[FUSION] = fusion


def _wrap(module: nn.Module) -> None:
    if TARGETS not in vars(module) and has_forward(module):
        # A partial, unlike a closure, survives deepcopy and pickling with its module.
        forward = partial(converted_forward, module, vars(module).get("forward"))
        if not isinstance(module, nn.Linear):  # Trainers choose a batch's columns by the names of its arguments.
            vars(forward)["__signature__"] = _bare_signature(module)
        module.forward = forward  # type: ignore[method-assign]
    vars(module).setdefault(TARGETS, ())
    vars(module)[_compat.REPLICATE] = partial(replicate, module)


def _bare_signature(module: nn.Module) -> inspect.Signature:
    """Annotations may not pickle."""
    parameters = inspect.signature(module.forward).parameters.values()
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def _unwrap(module: nn.Module) -> None:
    vars(module)[TARGETS] = ()  # That is all there is to do where someone has wrapped our forward since.
    vars(module).pop(BORROWED, None)
    vars(module).pop(FUSION, None)
    vars(module).pop(_compat.REPLICATE, None)
    forward = vars(module).get("forward")
    if forward is None:
        del vars(module)[TARGETS]
    elif isinstance(forward, partial) and forward.func is converted_forward:
        del module.forward, vars(module)[TARGETS]
        if forward.args[1] is not None:
            module.forward = forward.args[1]  # type: ignore[method-assign]


def _obstacles(model: nn.Module, weights: Sequence[Weight], readers: Readers) -> dict[str, str]:
    """What keeps each use of these weights from being reached, by its name."""
    attention = [each for each in model.modules() if isinstance(each, nn.MultiheadAttention)]
    in_attention = {*attention, *(each.out_proj for each in attention)}
    obstacles = {}
    for use in (use for weight in weights for use in weight.uses):
        if use.module in in_attention:
            obstacles[use.name] = IN_ATTENTION
        elif isinstance(use.module, nn.Embedding):
            obstacles[use.name] = LOOKED_UP
        elif not has_forward(use.module) and not any(readers.of(use)):
            obstacles[use.name] = f"{type(use.module).__name__} {NO_FORWARD}"
    return obstacles


def refuse_obstacles(obstacles: dict[str, str]) -> None:
    names = [name for name, obstacle in obstacles.items() if obstacle != LOOKED_UP]
    if names:
        others = f", nor those of {len(names) - 1} more weights" if len(names) > 1 else ""
        raise RuntimeError(
            f"the products of {names[0]} cannot be reached{others}: {obstacles[names[0]]}, "
            "or exclude what may train unquantized"
        )


def _peers(weights: Sequence[Weight], recipe: Recipe) -> dict[str, tuple[tuple[nn.Module, str], ...]]:
    """The siblings with which `mxtensor.convert` would share each weight's global scale."""
    if not recipe.quantization_aware or format_of(recipe).outer_scale != "matrix":
        return {}
    uses = {weight.name: weight.uses[0] for weight in weights}
    return {
        name: tuple((uses[peer].module, uses[peer].attribute) for peer in names if peer != name)
        for names in sharing_sets({weight.name: weight.tensor.shape for weight in weights})
        for name in names
    }
