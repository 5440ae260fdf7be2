"""The layers found in a model, and the choice among them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jseq._src.core.checks import warn
from jseq.convert.common.draft import Draft
from jseq.convert.imported import Imported

# The layers of a model by name. Each is read on demand, so that one refusal spares the others.
Found = dict[str, Callable[[], Draft]]


def refusal(reason: str) -> Callable[[], Draft]:
    def refuse() -> Draft:
        raise ValueError(reason)

    return refuse


def add_layer(found: Found, name: str, read: Callable[[], Draft]) -> None:
    """Adds a layer under its name, with "#2", "#3"... where that is taken."""
    unique, count = name, 1
    while unique in found:
        count += 1
        unique = f"{name}#{count}"
    found[unique] = read


def pick(found: Found, prefix: str, expected: str, hint: str = "") -> str:
    """The name of the layer under `prefix`, which may be left out if there is only one."""
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, got {type(prefix).__name__}")
    if not found:
        raise ValueError(f"found no recurrent layer: expected {expected}")
    for name in (prefix, prefix.rstrip("./"), prefix.rstrip("_")):
        if name in found:
            return name
    if not prefix and len(found) == 1:
        return next(iter(found))
    raise ValueError(f"prefix must name one of the layers {list(found)}, got {prefix!r}{hint}")


def amended(read: Callable[[], Draft], amend: Callable[[Draft], Any]) -> Callable[[], Draft]:
    def read_and_amend() -> Draft:
        amend(draft := read())
        return draft

    return read_and_amend


def import_layers(
    found: Found,
    names: Iterable[str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Imported]:
    """All the layers asked for, or an error that says which failed and which did not."""
    wanted = list(found) if names is None else [names] if isinstance(names, str) else list(names)
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(
        isinstance(value, Mapping) for value in options.values()
    ):
        raise TypeError(
            "options must map each layer's name to a dict, as in "
            f"{{{next(iter(found), 'rnn')!r}: {{'activation': 'relu'}}}}, got {options!r}"
        )
    for argument, listed in (("names", wanted), ("options", options)):
        if strangers := [name for name in listed if name not in found]:
            raise ValueError(f"{argument} has {strangers}, but the layers are {list(found)}")
    layers, notes, failures = {}, [], {}
    for name in filter(set(wanted).__contains__, found):
        try:
            layers[name], remarks = found[name]().settle(options.get(name, {}))
            notes += [f"layer {name!r}: {remark}" for remark in remarks]
        except ValueError as error:
            failures[name] = error
    if failures:
        others = [name for name in found if name not in failures]
        raise ValueError(
            f"cannot import {len(failures)} of {len(found)} recurrent layers:"
            + "".join(f"\n  {name!r}: {error}" for name, error in failures.items())
            + (f"\nThe others are {others}: pick them with names=[...]." if others else "")
            + "\nWhat a file does not record goes in load(path, options={name: {option: value}})."
        ) from next(iter(failures.values()))
    for note in notes:
        warn(note)
    return layers
