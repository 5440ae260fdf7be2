"""An optimiser's state mirrors the weights, names and all, but is no layer."""

import re

from jseq.convert.common.found import Found

_OPTIMISER = r"opt(im|imi[sz]er)?"
_STATE = re.compile(
    rf"/({_OPTIMISER}_?states?|param_states|{_OPTIMISER}(s|_\w+)?(/\d+)?/state|\d+/trace)/"
)
_ADAM_TWINS = {"/mu/": "/nu/", "/nu/": "/mu/"}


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
