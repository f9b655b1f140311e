"""`convert` and `undo`. Both change only a module's `forward`, never its class or its parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor, nn

from mxtensor import _compat
from mxtensor._formats import Format
from mxtensor._model.fused import sharing_sets
from mxtensor._model.weights import Use, Weight, find_weights
from mxtensor._quantization.choice import Filter, skip_reasons
from mxtensor._quantization.report import folded, format_sections, format_shape
from mxtensor.training._adapters import warn_of_adapters
from mxtensor.training._from_packed import drop_scales, start_from_packed
from mxtensor.training._intercept import TARGETS, Target, converted_forward
from mxtensor.training._recipe import Recipe, as_recipe, format_of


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
    model: nn.Module, recipe: str | Format | Recipe = "mxfp8", include: Filter = None, exclude: Filter = None
) -> Report:
    """Makes the model's products with its weights follow `recipe`, and reports on each weight.

    Converting again changes the recipe of the weights that it takes, and leaves the others as they are.
    A `quantization_aware` recipe also takes packed weights, which become trainable and keep their formats and scales.
    The weights that such a model has dense stay so.

    Args:
        model: Any module. It is changed in place, and keeps its parameters.
        recipe: How each operand is quantized: a `Recipe`, or a format.
        include, exclude: The layers to take and to leave alone, as for `mxtensor.convert`.
    """
    _check_model(model)
    report = Report(as_recipe(recipe))
    weights = find_weights(model)
    served = format_of(report.recipe) if report.recipe.quantization_aware else None
    report.skipped = skip_reasons([_LocalWeight(weight.uses) for weight in weights], include, exclude, served)
    start_from_packed(model, report, include, exclude)
    chosen: list[tuple[Weight, list[Use]]] = []
    attention_outputs = {id(each.out_proj) for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    for weight in weights:
        if weight.name in report.skipped or weight.name in report.from_packed:
            continue
        obstacles = [_obstacle(use, attention_outputs) for use in weight.uses]
        uses = [use for use, obstacle in zip(weight.uses, obstacles, strict=True) if obstacle is None]
        if uses:
            chosen.append((weight, uses))
        else:
            report.skipped[weight.name] = str(obstacles[0])
    drop_scales(model, [weight for weight, _ in chosen])
    peers = _peers([weight for weight, _ in chosen], report.recipe)
    for weight, uses in chosen:
        for use in uses:
            _install(use.module, Target(use.attribute, report.recipe, peers.get(weight.name, ())))
        report.converted[weight.name] = tuple(weight.tensor.shape)
    if report.recipe.quantization_aware:
        warn_of_adapters(model)
    return report


def undo(model: nn.Module) -> list[str]:
    """Returns every converted layer of `model` to unquantized products, and lists their weights."""
    _check_model(model)
    names = drop_scales(model)
    for path, module in model.named_modules():
        if TARGETS not in vars(module):
            continue
        names += [f"{path}.{target.attribute}".removeprefix(".") for target in getattr(module, TARGETS)]
        vars(module)[TARGETS] = ()  # That is all there is to do where someone has wrapped our forward since.
        forward = vars(module).get("forward")
        if isinstance(forward, partial) and forward.func is converted_forward:
            del module.forward, vars(module)[TARGETS]
            if forward.args[1] is not None:
                module.forward = forward.args[1]  # type: ignore[method-assign]
    return names


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}; for tensors use mxtensor.training.linear")


def _install(module: nn.Module, target: Target) -> None:
    if TARGETS not in vars(module):
        # A partial, unlike a closure, survives deepcopy and pickling with its module.
        module.forward = partial(converted_forward, module, vars(module).get("forward"))  # type: ignore[method-assign]
    others = [other for other in vars(module).get(TARGETS, ()) if other.attribute != target.attribute]
    vars(module)[TARGETS] = (*others, target)


def _obstacle(use: Use, attention_outputs: set[int]) -> str | None:
    module = use.module
    if isinstance(module, nn.MultiheadAttention) or id(module) in attention_outputs:
        return "nn.MultiheadAttention multiplies inside one torch function; build attention from nn.Linear"
    if isinstance(module, nn.Embedding):
        return "an embedding is looked up, not multiplied"
    if type(module).forward in (nn.Module.forward, nn.ParameterList.forward, nn.ParameterDict.forward):
        return f"{type(module).__name__} has no forward; call mxtensor.training.linear or grouped_mm where it is used"
    return None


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
