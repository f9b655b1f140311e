"""How each operand of a training step is quantized."""

from dataclasses import KW_ONLY, dataclass, fields

from mxtensor._backends.training import TRAINED, TRAINING_RULES
from mxtensor._formats import FORMATS, Format, resolve_rule
from mxtensor._ops.training import training_format
from mxtensor._quantization.plan import scale_rule

PRODUCTS = ("output", "input_gradient", "weight_gradient")
FOUR_BIT_MEASURES = ("square_blocks", "hadamard", "stochastic_rounding")


@dataclass(frozen=True, repr=False)
class Recipe:
    """The formats and roundings of a layer's three products. A format's name stands for `Recipe(name)`.

    Args:
        format: Of weights and activations.
        gradient_format: Of gradients; `format` by default.
        scale_rule: The format's own by default. Stochastic rounding always takes "rceil", since clipping is a bias.
            With `quantization_aware` it is the weights', by default that of `mxtensor.convert`'s default method.
        high_precision: The products to leave unquantized: "output", "input_gradient", "weight_gradient".
        square_blocks: Weights share a scale over squares, so that forward and backward see the same values.
        hadamard: Mix each 16 tokens by a random Hadamard transform in the weight gradient.
        stochastic_rounding: Round gradients without bias. These three are on by default for 4-bit formats.
        recast_weights: Cast each weight again in backward, rather than hold a packed copy until then.
            The same goes for the input of a fused MLP's last layer.
        cache_weights: Keep each weight's casts until its values change, so that microbatches share them.
        gather_packed: Let FSDP2 gather weights packed, where that moves fewer bytes.
        quantization_aware: Run the forward pass of `mxtensor.convert(model, format, activations)`, in any
            format, and pass unquantized gradients straight through it.
        activations: With `quantization_aware`, the format of activations; by default they are not quantized.
    """

    format: str = "mxfp8"
    _: KW_ONLY
    gradient_format: str | None = None
    scale_rule: str | None = None
    high_precision: tuple[str, ...] = ()
    square_blocks: bool | None = None
    hadamard: bool | None = None
    stochastic_rounding: bool | None = None
    recast_weights: bool = False
    cache_weights: bool = False  # Older pickles lack these two, and so read the defaults.
    gather_packed: bool = True
    quantization_aware: bool = False
    activations: str | None = None

    def __post_init__(self) -> None:
        settled = self._settle_fine_tuning() if self.quantization_aware else self._settle_training()
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def _settle_fine_tuning(self) -> dict[str, object]:
        for name in ("gradient_format", "high_precision", *FOUR_BIT_MEASURES):
            if getattr(self, name):
                raise ValueError(f"quantization_aware follows mxtensor.convert, which has no {name}; leave it out")
        activations = None if self.activations is None else Format.named(self.activations).name
        format = Format.named(self.format)
        rule = str(self.scale_rule or scale_rule(format)).lower()
        if rule not in ("search", format.default_rule):
            raise ValueError(
                f"mxtensor.convert packs {format} by the scale rule 'search', or by {format.default_rule!r} under "
                f"method='rtn'; choose one of those, not {self.scale_rule!r}"
            )
        return {"format": format.name, "activations": activations, "scale_rule": resolve_rule(format, rule)}

    def _settle_training(self) -> dict[str, object]:
        if self.activations is not None:
            raise ValueError("activations needs quantization_aware=True; otherwise they take the weights' format")
        format = training_format(self.format)
        gradients = training_format(self.gradient_format or format)
        if gradients.block != format.block:
            raise ValueError(f"{format} and {gradients} have different block sizes; nvfp4 pairs only with itself")
        rule = format.default_rule if self.scale_rule is None else str(self.scale_rule).lower()
        if rule not in TRAINING_RULES:
            raise ValueError(f"training has no scale rule {self.scale_rule!r}; choose from {', '.join(TRAINING_RULES)}")
        kept = [self.high_precision] if isinstance(self.high_precision, str) else list(self.high_precision)
        for product in kept:
            if product not in PRODUCTS:
                raise ValueError(f"high_precision names an unknown product, {product!r}; choose from {PRODUCTS}")
        unset = [name for name in FOUR_BIT_MEASURES if getattr(self, name) is None]
        return dict.fromkeys(unset, format.element.bits == 4) | {
            "format": format.name,
            "gradient_format": gradients.name,
            "scale_rule": rule,
            "high_precision": tuple(product for product in PRODUCTS if product in kept),
        }

    def __repr__(self) -> str:
        usual = Recipe(self.format, quantization_aware=self.quantization_aware)
        changed = [field.name for field in fields(self) if getattr(self, field.name) != getattr(usual, field.name)]
        shown = ["quantization_aware"] * self.quantization_aware + changed
        return f"Recipe({', '.join([repr(self.format), *(f'{name}={getattr(self, name)!r}' for name in shown)])})"


_NAMED = {format.name: Recipe(format.name) for format in TRAINED.formats}


def as_recipe(recipe: str | Format | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe.lower() in _NAMED:
        return _NAMED[recipe.lower()]
    if not isinstance(recipe, (str, Format)):
        raise TypeError(f"a recipe is a name such as 'mxfp8' or a mxtensor.training.Recipe, not {recipe!r}")
    return _NAMED[training_format(recipe).name]


def format_of(recipe: Recipe, gradients: bool = False) -> Format:
    return FORMATS[(gradients and recipe.gradient_format) or recipe.format]
