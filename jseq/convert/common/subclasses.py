"""What a live layer does beyond its framework's own class, which its weights do not show."""

import inspect
import re
from collections.abc import Mapping
from typing import Any

# Methods that have no part in a call.
_HARMLESS = re.compile(
    r"__(?!call__|getattribute__)\w+__|reset_parameters|init_\w+|extra_repr|extend_repr"
    r"|(get|from)_config|train|eval|set_train|set_view|_?load_\w*state_dict|flatten_parameters"
)
_ENTRY_POINTS = ("forward", "construct", "call")
# Those of the backward pass change no result.
HOOKS = re.compile(r"_\w*forward(_pre)?_hooks?")


def comes_from(packages: tuple[str, ...], definition: Any) -> bool:
    return f"{getattr(definition, '__module__', '')}.".startswith(packages)


def derives_from(layer: Any, packages: tuple[str, ...], *names: str) -> bool:
    return any(cls.__name__ in names and comes_from(packages, cls) for cls in type(layer).__mro__)


def departures(layer: Any, packages: tuple[str, ...]) -> list[str]:
    """The methods that `layer` does not take from `packages`, and its hooks."""
    classes = type(layer).__mro__
    standard = {
        name
        for cls in classes
        for name, value in vars(cls).items()
        if comes_from(packages, cls) and _is_method(value) and not _HARMLESS.fullmatch(name)
    }
    overridden = {
        name
        for name in standard - set(getattr(layer, "__dataclass_fields__", ()))  # Not options.
        if not comes_from(packages, next(cls for cls in classes if name in vars(cls)))
    }
    attributes = getattr(layer, "__dict__", {})
    overridden |= {
        name
        for name in _ENTRY_POINTS
        if name in attributes and not _only_wraps(attributes[name], layer, name, packages)
    }
    facts = [f"overrides {', '.join(sorted(overridden))}"] if overridden else []
    facts += [f"has hooks in {name}" for name in hooks_of(layer)]
    return [f"{type(layer).__name__} {fact}" for fact in facts]


def hooks_of(holder: Any) -> list[str]:
    """The names of its tables of hooks that are not empty."""
    return [
        name
        for name, table in getattr(holder, "__dict__", {}).items()
        if HOOKS.fullmatch(name) and isinstance(table, Mapping) and table
    ]


def _is_method(value: Any) -> bool:
    return callable(value) or isinstance(value, property | classmethod)


def _only_wraps(function: Any, layer: Any, name: str, packages: tuple[str, ...]) -> bool:
    """Whether an instance's own method is its class's, in wrappers such as Keras adds."""

    def is_foreign(wrapper: Any) -> bool:  # `functools.wraps` forges `__module__`.
        home = getattr(wrapper, "__globals__", {}).get("__name__", "")
        return inspect.ismethod(wrapper) or not f"{home}.".startswith(packages)

    inner = inspect.unwrap(function, stop=is_foreign)
    return getattr(inner, "__self__", None) is layer and (
        getattr(inner, "__func__", None) is getattr(type(layer), name, None)
    )
