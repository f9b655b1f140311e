"""What `quantize_checkpoint` does with FP8 layers that a layout for servers cannot take as they are."""

import re
from collections.abc import Callable, Mapping

from mxtensor._checkpoint.entries import Entry
from mxtensor._checkpoint.fitting import listed
from mxtensor._checkpoint.planning import Output
from mxtensor._checkpoint.schemes.base import OWN_LAYOUT, Layout
from mxtensor._model.naming import ModelMap


def settled(
    entries: Mapping[str, Entry], names: ModelMap, layout: Layout, plan: Callable[[Mapping[str, Entry]], Output]
) -> Output:
    """What `plan` makes of the entries, with the least change that it accepts, and a note on that change."""
    static = [name for name, entry in entries.items() if entry.form.static_input]
    unserved = [name for name in static if not layout.serves_input_scale(entries[name].form, _is_expert(name, names))]
    revised = {name: entries[name].with_activations(entries[name].form.activations) for name in unserved}
    try:
        output = plan({**entries, **revised})
        notes = [_dynamic_note(unserved)] if unserved else []
    except ValueError as error:
        revised = {name: entry.decoded for name, entry in entries.items() if entry.decoded}
        if not revised or not any(entry.form.format and not entry.decoded for entry in entries.values()):
            raise
        output = plan({**entries, **revised})
        reason = re.sub(f"(, or|;) {OWN_LAYOUT}$", "", str(error))
        notes = [f"the source's {len(revised)} FP8 weights became dense ones, which --to mxtensor avoids: {reason}"]
    output.revised = revised
    output.notes += notes
    return output


def _is_expert(name: str, names: ModelMap) -> bool:
    place = names.place(name)
    return place is not None and names.holds_experts(place.name)


def _dynamic_note(names: list[str]) -> str:
    return (
        f"the activations of {listed(names)} take a dynamic scale for each token, and not their calibrated one, "
        "since servers use one there only with fp8_tensor weights"
    )
