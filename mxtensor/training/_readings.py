"""What a monitor has measured."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from mxtensor._quantization.report import folded, format_sections
from mxtensor.training._measures import SUMS

OPERANDS = ("input", "weight", "gradient")


@dataclass(frozen=True)
class Reading:
    """What rounding to `format` did to one operand of a layer, over `values` values in `casts` casts.

    `error` is the norm of the rounding error over the norm of the values. `underflow` is the share of nonzero values
    that became zero, and `saturation` the share of all that lay beyond the largest that their scale allows. `nonfinite`
    is the share that became NaN or infinite, which the other three leave out.
    """

    format: str
    casts: int
    values: int
    error: float
    underflow: float
    saturation: float
    nonfinite: float


@dataclass
class Tally:
    format: str
    casts: int
    sums: Tensor

    def reading(self) -> Reading:
        sums = dict(zip(SUMS, self.sums.tolist(), strict=True))
        return Reading(
            self.format,
            self.casts,
            values=int(sums["values"]),
            error=math.sqrt(_share(sums["squared_error"], sums["squared_values"])),
            underflow=_share(sums["underflowed"], sums["nonzero"]),
            saturation=_share(sums["saturated"], sums["values"] - sums["nonfinite"]),
            nonfinite=_share(sums["nonfinite"], sums["values"]),
        )


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@dataclass(repr=False, eq=False)
class Readings:
    """What `monitor` yields. It can be read during the run and after it, and prints as a table."""

    _names: list[str] = field(default_factory=list)  # Of all the model's weights, in order.
    _converted: list[str] = field(default_factory=list)
    _tallies: dict[str, dict[str, Tally]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        tallies = {name: {role: vars(each) for role, each in own.items()} for name, own in self._tallies.items()}
        return vars(self) | {"_tallies": tallies}  # Pickles name no private class.

    def __setstate__(self, state: dict[str, Any]) -> None:
        tallies = {name: {role: Tally(**each) for role, each in own.items()} for name, own in state["_tallies"].items()}
        vars(self).update(state, _tallies=tallies)

    @property
    def layers(self) -> dict[str, dict[str, Reading]]:
        """By the name of each weight, a reading for its "input", "weight" and "gradient", where those were rounded."""
        measured = {name: self._tallies[name] for name in self._names if name in self._tallies}
        return {
            name: {operand: own[operand].reading() for operand in OPERANDS if operand in own}
            for name, own in measured.items()
        }

    @property
    def unseen(self) -> list[str]:
        """The converted weights that have no reading: they did not run, or ran compiled."""
        return [name for name in self._converted if name not in self._tallies]

    def to_dict(self) -> dict[str, dict[str, dict[str, Any]]]:
        """`layers` in plain values, as JSON and loggers take them."""
        return {name: {operand: asdict(each) for operand, each in own.items()} for name, own in self.layers.items()}

    def __repr__(self) -> str:
        rows = [("weight", "operand", "format", "error", "underflow", "saturation", "nonfinite")]
        for name, own in self.layers.items():
            for operand, each in own.items():
                shares = each.error, each.underflow, each.saturation, each.nonfinite
                rows.append((name, operand, each.format, *map(_percent, shares)))  # type: ignore[arg-type]
        unseen = ", ".join(label for label, _ in folded(self.unseen, lambda name: None, each=False))
        summary = f"{len(self._tallies)} weights measured" + (f"; not run, or run compiled: {unseen}" if unseen else "")
        return format_sections([rows], summary)

    def _add(self, name: str, operand: str, format: str, sums: Tensor) -> None:
        tally = self._tallies.setdefault(name, {}).setdefault(operand, Tally(format, 0, sums.new_zeros(len(SUMS))))
        tally.format = format
        tally.casts += 1
        tally.sums = tally.sums.to(sums.device) + sums


def _percent(share: float) -> str:
    return "<0.01%" if 0 < share < 0.0001 else f"{share:.2%}" if share else "0"
