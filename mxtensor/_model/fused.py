"""The layers that servers run as one product."""

from collections.abc import Iterable, Mapping, Sequence

from mxtensor._model.families import FUSED_LAYERS

_LINES_OF = {
    end: [index for index, line in enumerate(FUSED_LAYERS) if end in line] for line in FUSED_LAYERS for end in line
}


def fused_sets(names: Iterable[str]) -> list[list[str]]:
    """Divides weights, by name, into the sets that servers fuse. Any other weight is a set of its own."""
    order = {name: position for position, name in enumerate(names)}
    sets = {name: [name] for name in order}
    first_member: dict[tuple[str, int], str] = {}
    for name in order:
        for place in _places(name):
            other = first_member.setdefault(place, name)
            if sets[other] is not sets[name]:
                merged = sorted(sets[other] + sets[name], key=order.__getitem__)
                sets.update(dict.fromkeys(merged, merged))
    return [members for name, members in sets.items() if members[0] == name]


def _places(name: str) -> list[tuple[str, int]]:
    """Each line of the table that a weight is in, with the module below which that line applies."""
    parts = name.removesuffix(".weight").split(".")
    return [
        (".".join(parts[:-depth]), line) for depth in (1, 2) for line in _LINES_OF.get(".".join(parts[-depth:]), ())
    ]


def fused_keys(names: Iterable[str]) -> dict[str, str]:
    """For each weight, the first name of its set."""
    return {name: members[0] for members in fused_sets(names) for name in members}


def sharing_sets(shapes: Mapping[str, Sequence[int]]) -> list[list[str]]:
    """The sets that share global scales: matrices, or stacks of equally many, which share expert by expert."""
    sets: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, key in fused_keys(shapes).items():
        sets.setdefault((key, tuple(shapes[name][:-2])), []).append(name)
    return list(sets.values())
