"""Finds the layers in a file by what it holds, and in a folder or archive by its files."""

import contextlib
import dataclasses
import re
import tempfile
from pathlib import Path

from jseq._src.core.checks import warn
from jseq.convert.array_files import find_in_arrays, find_in_npy, find_in_npz, read_safetensors
from jseq.convert.common import archives
from jseq.convert.common.found import Found, add_layer
from jseq.convert.common.guards import Budget, Damaged, check_depth
from jseq.convert.flax.msgpack_file import read_msgpack
from jseq.convert.flax.orbax_folder import beside_steps, is_orbax, read_orbax
from jseq.convert.formats import HEAD_BYTES, KNOWN_FORMATS, identify
from jseq.convert.json_file import read_json
from jseq.convert.keras.file import find_in_hdf5
from jseq.convert.mindspore.file import find_in_checkpoint
from jseq.convert.onnx.nodes import find_onnx_file
from jseq.convert.shards import shards_of
from jseq.convert.torch import file as torch_file
from jseq.convert.torch.checkpoint import find_in_checkpoints

# A folder's file that cannot be identified is worth a word only if it is named like a model.
_LIKE_A_MODEL = re.compile(
    r"\.(pt[hl2]?|ckpt|bin|safetensors|np[yz]|onnx|ort|keras|h(df)?5|msgpack|pkl|pickle|pb|tflite"
    r"|mlmodel|gguf|data-\d+-of-\d+|zip|7z|rar|zst|gz)\Z"
)
_IN_AN_NPZ = re.compile(r"\.(npy|json|txt|md|ya?ml)\Z")


@dataclasses.dataclass
class Finder:
    """One search. Messages call a path by its `name`, since it may lie in a temporary folder."""

    budget: Budget = dataclasses.field(default_factory=Budget)
    # Why a folder's files were passed over.
    skipped: list[Exception] = dataclasses.field(default_factory=list)
    _files_read: set[Path] = dataclasses.field(default_factory=set)
    _unpacked: list[Path] = dataclasses.field(default_factory=list)

    def find(self, path: Path, resources: contextlib.ExitStack) -> Found:
        """At least one layer, each of which can be read until `resources` close."""
        kind = self._identify(path, str(path))
        if found := self._find(kind, path, str(path), resources, 0):
            for error in self.skipped:
                warn(f"skipped a file, which may hold recurrent layers: {error}")
            return found
        for error in self.skipped:
            if isinstance(error, ImportError) or len(self.skipped) == 1:
                raise error
        if kind == "JSON file" and not shards_of(path):
            raise ValueError(
                f"{path} is JSON with no recurrent layer, such as a configuration or a server's "
                "error. A layer's weights are nested lists, under names such as weight_hh_l0"
            )
        raise ValueError(
            f"found no recurrent layer in the {kind} {path}"
            + ("".join(f"\n  {error}" for error in self.skipped[:8]) or self._hint(kind, path))
        )

    def _hint(self, kind: str, path: Path) -> str:
        if kind == "folder" or self._unpacked:
            held = [child.name for child in archives.children([*self._unpacked, path][0])]
            return f", which holds {held[:8]}. A model is a {KNOWN_FORMATS}"
        return (
            ". A layer is recognised by its framework's names for the weights, or as an ONNX LSTM, "
            "GRU or RNN node, so a cell that is written out as separate operations is not"
        )

    def _identify(self, path: Path, name: str) -> str:
        if path.is_dir():
            return "Orbax checkpoint" if is_orbax(path) else "folder"
        if path.exists() and not path.is_file():
            raise ValueError(f"{name} is a stream, not a file")
        with path.open("rb") as file:
            return identify(name, file.read(HEAD_BYTES))

    def _find(
        self, kind: str, path: Path, name: str, resources: contextlib.ExitStack, depth: int
    ) -> Found:
        check_depth(depth, name)
        try:
            if kind == "Orbax checkpoint":
                self._earn(path)
                for other in beside_steps(path):
                    if is_orbax(other) if other.is_dir() else _LIKE_A_MODEL.search(other.name):
                        self._pass_over(f"{name}/{other.name}", "lies beside Orbax's steps")
                return find_in_arrays(read_orbax(path, self.budget))
            if kind == "folder":
                return self._find_in_folder(path, name, resources, depth)
            shards = shards_of(path)
            if self._files_read.issuperset(shards or [path]):
                return {}
            self._files_read.update(shards or [path])
            if shards:
                kinds = {self._identify(s, f"the shard {s.name} of {name}") for s in shards}
                kind = kinds.pop()
                if kinds:
                    raise Damaged("its shards are of different formats")
            return self._find_in_files(kind, shards or [path], name, resources, depth)
        except Damaged as error:
            raise ValueError(error.naming(f"the {kind} {name}")) from error

    def _pass_over(self, name: str, reason: str) -> None:
        self.skipped.append(ValueError(f"{name} {reason}: load it by its own path"))

    def _earn(self, path: Path) -> None:
        if not any(map(path.is_relative_to, self._unpacked)):
            files = filter(Path.is_file, [path, *path.rglob("*")] if path.is_dir() else [path])
            self.budget.earn(sum(file.stat().st_size for file in files))

    def _find_in_files(
        self, kind: str, paths: list[Path], name: str, resources: contextlib.ExitStack, depth: int
    ) -> Found:
        """`paths` are the shards of one model, which is most often a single file."""
        budget, path = self.budget, paths[0]
        for shard in paths:
            self._earn(shard)
        match kind:
            case "safetensors file":
                parts = [read_safetensors(shard, resources) for shard in paths]
                return find_in_arrays({k: v for part in parts for k, v in part.items()})
            case "Flax msgpack file":
                parts = [read_msgpack(shard.read_bytes()) for shard in paths]
                return find_in_arrays({k: v for part in parts for k, v in part.items()})
            case "HDF5 file":
                return find_in_hdf5(paths, budget, resources)
            case "PyTorch checkpoint":
                return find_in_checkpoints(
                    torch_file.read_legacy(shard.read_bytes(), budget) for shard in paths
                )
            case "zip archive":
                zips = [resources.enter_context(archives.open_archive(shard)) for shard in paths]
                members = archives.file_names(zips[0])
                if torch_file.is_checkpoint(member.partition("/")[2] for member in members):
                    return find_in_checkpoints(torch_file.read_zip(z, budget) for z in zips)
                if any(member.partition("/")[2] == "archive_format" for member in members):
                    raise ValueError(f"{name} is from torch.export: save a state_dict instead")
        if len(paths) > 1:
            raise ValueError(f"{name} is one of several shards, which no {kind} is known to have")
        match kind:
            case "JSON file":
                return find_in_arrays(read_json(path, name, budget))
            case "MindSpore checkpoint":
                return find_in_checkpoint(path.read_bytes())
            case "ONNX model":
                return find_onnx_file(path, budget)
            case "NumPy file":
                return find_in_npy(path, name, budget)
            case "zip archive" if all(map(_IN_AN_NPZ.search, members)) and ".npy" in {
                member[-4:] for member in members
            }:
                return find_in_npz(zips[0], name, budget)
        folder = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="jseq-")))
        self._unpacked.append(folder)
        archives.unpack(kind, path, folder, budget)
        return self._find(self._identify(folder, name), folder, name, resources, depth + 1)

    def _find_in_folder(
        self, folder: Path, name: str, resources: contextlib.ExitStack, depth: int
    ) -> Found:
        """If several of its files hold layers, each layer's name starts with its file's."""
        children = archives.children(folder)
        if torch_file.is_checkpoint(child.name for child in children) and len(children) > 1:
            self._earn(folder)
            return find_in_checkpoints([torch_file.read_unzipped(folder, self.budget)])
        holders: dict[str, Found] = {}
        for child in children:
            kind, inner = None, f"{name}/{child.name}"
            # A link to a folder may lead in a circle.
            if child.is_dir() and (child.is_symlink() or child.name in (".git", ".cache")):
                if not child.resolve().is_relative_to(folder.resolve()):
                    self._pass_over(inner, "is a link to a folder")
                continue
            with contextlib.ExitStack() as own:
                try:
                    kind = self._identify(child, inner)
                    if found := self._find(kind, child, inner, own, depth + 1):
                        holders[child.name] = found
                        resources.push(own.pop_all())
                except (ValueError, ImportError, OSError) as error:
                    if kind or _LIKE_A_MODEL.search(child.name):
                        self.skipped.append(error)
        layers: Found = {}
        for holder, found in holders.items():
            for layer, read in found.items():
                full_name = f"{holder}/{layer}" if layer else holder
                add_layer(layers, full_name if len(holders) > 1 else layer, read)
        return layers
