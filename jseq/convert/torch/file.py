"""Files from `torch.save`, read without running any of their code."""

import functools
import io
import pickle
import pickletools
import re
import warnings
import zipfile
from typing import IO, Any

from jseq.convert.common.arrays import Stored, flatten
from jseq.convert.common.guards import Budget, read_member, require

# The pickled number that opens the format from before PyTorch 1.6.
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_IF_TRUSTED = "If you trust it, run torch.save({}.state_dict(), 'weights.pt') and load that"
# Training scripts save these beside the weights. Each is replaced by a placeholder, never built.
_BOOKKEEPING = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "datetime.datetime",
    "datetime.timedelta",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "pytorch_lightning.callbacks.early_stopping.EarlyStopping",
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "builtins.dict",
    "builtins.float",
    "builtins.int",
    "builtins.list",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)
# These become plain dicts, which the unpickler knows how to fill.
_ATTRIBUTE_DICTS = (
    "pytorch_lightning.utilities.parsing.AttributeDict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
)


class Placeholder:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_zip(file: IO[bytes], archive: zipfile.ZipFile, budget: Budget) -> dict[str, Any]:
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in members or any(name.startswith("code/") for name in members):
        raise ValueError(
            "this is a TorchScript archive, and loading one runs its code. "
            + _IF_TRUSTED.format("torch.jit.load(path)")
        )
    size = sum(info.file_size for info in archive.infolist())
    budget.spend("the archive", [size])
    _inspect(io.BytesIO(read_member(archive, members["data.pkl"].filename, budget)), size, budget)
    return _unpickle(file, budget)


def read_legacy(file: IO[bytes], size: int, budget: Budget) -> dict[str, Any]:
    # In memory, since a read from a file first allocates the length that the pickle declares.
    stream = io.BytesIO(file.read())
    for _ in ("magic number", "protocol", "system", "checkpoint"):
        _inspect(stream, size, budget)
    return _unpickle(stream, budget)


def _inspect(stream: IO[bytes], size: int, budget: Budget) -> None:
    """Reads one pickle's opcodes, for modules and for sizes that PyTorch would allocate."""
    number = 0
    bytearray_slots: set[int] = set()
    after_bytearray = False
    for opcode, argument, _ in pickletools.genops(stream):
        value: Any = argument
        if opcode.name == "GLOBAL" and value.startswith("torch.nn.modules."):
            raise ValueError(
                f"this is a pickled module ({value.replace(' ', '.')}), and loading one runs its "
                "code. " + _IF_TRUSTED.format("torch.load(path, weights_only=False)")
            )
        if opcode.name == "GLOBAL" and value == "torch ScriptObject":
            raise ValueError(
                "the checkpoint holds TorchScript objects, as dynamically quantised layers do, "
                "which are unsupported: save the model before quantising it"
            )
        if opcode.name == "PROTO" and value > 3:
            raise ValueError(
                f"the checkpoint has pickle protocol {value}, which PyTorch can read only by "
                "running its code. If you trust it, load it and save it with the default protocol"
            )
        if opcode.name in ("BININT", "BININT1", "BININT2", "LONG1"):
            number = value
            if after_bytearray:
                budget.spend("a bytearray", [number])
        elif opcode.name == "BINPERSID" and number > size:
            raise ValueError(
                f"the checkpoint is truncated or damaged: it declares a tensor of {number:,} "
                f"elements, over the limit of the {size:,} bytes that it holds"
            )
        if opcode.name.endswith("PUT"):
            bytearray_slots |= {value} if after_bytearray else set()
        elif opcode.name != "MARK":
            after_bytearray = (opcode.name == "GLOBAL" and value.endswith(" bytearray")) or (
                opcode.name.endswith("GET") and value in bytearray_slots
            )


def _unpickle(file: IO[bytes], budget: Budget) -> dict[str, Any]:
    torch = require("torch", "Reading a PyTorch checkpoint")
    if torch.__version__ < "2.6":  # Compares as a version. Before it, weights_only could run code.
        raise ImportError("Reading a PyTorch checkpoint safely needs: pip install 'torch>=2.6'")
    file.seek(0)
    placeholders: list[tuple[Any, str]] = [(Placeholder, name) for name in _BOOKKEEPING]
    placeholders += [(dict, name) for name in _ATTRIBUTE_DICTS]
    placeholders += [(lambda factory=None: {}, "collections.defaultdict")]
    try:
        with torch.serialization.safe_globals(placeholders), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            checkpoint = torch.load(file, weights_only=True, map_location="cpu", mmap=False)
    except pickle.UnpicklingError as error:
        text = str(error)
        cause = re.search(r"GLOBAL (\S+)", text) or re.search(r"Unpickler error:\s*(.+)", text)
        detail = cause[1] if cause else "unknown content"
        raise ValueError(
            f"the checkpoint holds more than weights, such as a pickled module or object "
            f"({detail}), and loading that could run its code. If you trust it, open it with "
            "torch.load(path, weights_only=False) and pass the state_dict to from_torch"
        ) from error

    def checked(name: str, tensor: Any) -> Any:
        # Strides of zero let a few stored bytes declare any shape.
        budget.spend(name, tensor.shape, tensor.element_size())
        return tensor

    def refuse(name: str) -> None:
        raise ValueError(f"{name} is not a tensor: save NumPy arrays with np.savez instead")

    arrays = {}
    for name, leaf in flatten(checkpoint, ".").items():
        if torch.is_tensor(leaf):
            arrays[name] = Stored(tuple(leaf.shape), functools.partial(checked, name, leaf))
        elif isinstance(leaf, Placeholder):
            arrays[name] = Stored((), functools.partial(refuse, name))
    return arrays
