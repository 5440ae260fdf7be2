"""An optimiser's state mirrors the weights, names and all, but is no layer."""

import re
from collections.abc import Mapping
from typing import Any

from jseq._src.core.checks import warn
from jseq.convert.common.found import Found, refusal
from jseq.convert.common.names import overlooked

_OPTIMISER = r"opt(im|imi[sz]er)?"
_STATE = re.compile(
    rf"/({_OPTIMISER}_?states?|param_states|{_OPTIMISER}(s|_\w+)?(/\d+)?/state|\d+/trace)/"
)
_ADAM_TWINS = {"/mu/": "/nu/", "/nu/": "/mu/"}


def only_layers(found: Found, arrays: Mapping[str, Any]) -> Found:
    """Without an optimiser's copies, and with a word on what looks like a layer but was missed."""
    missed = dict.fromkeys(overlooked(arrays, found), refusal(""))
    if found and (names := [n for n in without_optimiser_layers(found | missed) if n in missed]):
        warn(
            f"skipped {names[:4]}, which may be recurrent layers: "
            "their weights do not have the names of any framework's standard cell"
        )
    return without_optimiser_layers(found)


def without_optimiser_layers(found: Found) -> Found:
    """All of them if there are no others, since some optimisers hold the only weights."""
    paths = {name: f"/{name.replace('.', '/')}/" for name in found}
    every_path = set(paths.values())

    def is_state(path: str) -> bool:
        if "/ema/" in path:  # Averaged weights, which people do deploy.
            return False
        return bool(_STATE.search(path)) or any(
            moment in path and path.replace(moment, twin, 1) in every_path
            for moment, twin in _ADAM_TWINS.items()
        )

    return {name: read for name, read in found.items() if not is_state(paths[name])} or found
