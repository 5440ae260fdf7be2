"""Weights that are cut into several files, as Keras and Hugging Face do, with a JSON index."""

import json
import re
from pathlib import Path

_NUMBERED = re.compile(r"(.*-)\d{5}(-of-(\d{5})\..*)")
_MAX_INDEX_BYTES = 2**26


def shards_of(path: Path) -> list[Path]:
    """All the files of the model that `path` is a shard or the index of. Empty if it is neither."""
    names = _listed(path)
    # An index is named like its shards, which spares reading every JSON file beside them.
    stem = re.split(r"[-_]\d{5}", path.name)[0]
    if not names and stem != path.name:
        indexes = sorted(p for p in path.parent.glob("*.json") if p.name.startswith(stem))
        names = next((listed for listed in map(_listed, indexes) if path.name in listed), [])
    if not names and (match := _NUMBERED.fullmatch(path.name)):
        first = int(not path.with_name(f"{match[1]}00000{match[2]}").exists())
        names = [f"{match[1]}{first + n:05}{match[2]}" for n in range(int(match[3]))]
    for name in names:
        if Path(name).name != name or not (path.parent / name).is_file():
            raise ValueError(f"the shard {name!r} is missing: it belongs beside {path.name}")
    return [path.parent / name for name in names]


def _listed(index: Path) -> list[str]:
    if not index.is_file() or index.stat().st_size > _MAX_INDEX_BYTES:
        return []
    with index.open("rb") as file:
        if not (start := file.read(64)).lstrip().startswith(b"{"):
            return []
        try:
            places = json.loads(start + file.read())["weight_map"].values()
        except (ValueError, RecursionError, KeyError, AttributeError):
            return []
    return sorted({str(n) for names in places for n in (names if type(names) is list else [names])})
