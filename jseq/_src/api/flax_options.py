"""What the NNX and linen layers share: their options, and how those reach the functions.

Both frameworks build a constructor from dataclass fields, so each option is declared once, here.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jseq._src.api import init, recurrent
from jseq._src.api.init import Initializer
from jseq._src.api.stack import checked_stack
from jseq._src.core import checks
from jseq._src.core.cells import Activation
from jseq._src.core.dropout import may_drop
from jseq._src.core.dtypes import arithmetic_dtype, cast
from jseq._src.core.params import FlaxLayer, Layout, Params, read_layout
from jseq._src.jax_utils.activations import picklable

INITIALIZERS = ("kernel_init", "recurrent_kernel_init", "bias_init")
RATES = ("dropout", "recurrent_dropout")
_ACTIVATIONS = ("activation", "gate_activation")
_Functions = dict[str, Callable[..., Any]]
_INIT: _Functions = {"lstm": init.init_lstm, "gru": init.init_gru, "rnn": init.init_rnn}
_RUN: _Functions = {"lstm": recurrent.lstm, "gru": recurrent.gru, "rnn": recurrent.rnn}


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Recurrent(FlaxLayer):
    """The options of every kind of cell. A framework's class adds the sizes and initialisers."""

    batch_first: bool
    num_layers: int = 1
    bidirectional: bool = False
    use_bias: bool = True
    reverse: bool = False
    dropout: float | Array = 0.0
    recurrent_dropout: float | Array = 0.0
    deterministic: bool = False
    activation: Activation = jnp.tanh
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: lax.PrecisionLike = None
    implementation: recurrent.Implementation = None

    _kind: ClassVar[str]
    # The options that go as they are to the kind's `init_*` and to its sequence function.
    _init_options: ClassVar[tuple[str, ...]] = (
        "hidden_size",
        "num_layers",
        "bidirectional",
        "use_bias",
    )
    _run_options: ClassVar[tuple[str, ...]] = (
        "batch_first",
        "reverse",
        "activation",
        "precision",
        "implementation",
    )

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        """Flax's own `RNN` takes a cell, where these take sizes."""
        if any(hasattr(a, "initialize_carry") for a in (*args, kwargs.get("cell"))):
            raise TypeError(
                f"jseq's {cls._kind.upper()} takes sizes, and not a cell. To speed up Flax's "
                "RNN(cell), keep it as it is and call it through jseq.fuse(model.apply) in linen, "
                "or jseq.nnx.fuse(model) in NNX."
            )
        return super().__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle cannot find JAX's activations by name, and a copy of one would compile apart."""
        state: Any = super().__getstate__()
        return state | {name: picklable(state[name]) for name in _ACTIVATIONS if name in state}

    def zero_state(self, batch_shape: int | Sequence[int] = (), *, out_sharding: Any = None) -> Any:
        """Zeros `[L*D, *batch, H]` for each array of the state. It reads only the options."""
        sizes: dict[str, Any] = {
            name: checks.integer(name, size, minimum=1)
            for name in ("hidden_size", "num_layers", "proj_size")
            if (size := getattr(self, name, None)) is not None
        }
        layout = Layout(self._kind, input_size=0, directions=1 + self.bidirectional, **sizes)
        dtype = checks.float_dtype("dtype", self.param_dtype if self.dtype is None else self.dtype)
        return init.zeros_for(
            layout, batch_shape, arithmetic_dtype(np.zeros((), dtype)), out_sharding
        )

    def _params_and_options(self) -> tuple[Params, dict[str, Any]]:
        names = [name for name in self._run_options if name != "implementation"]
        return self._stored_params(), self._options([*names, "dtype"])

    def _stored_params(self) -> Params:
        raise TypeError(
            "A linen layer holds no parameters. Pass variables['params'], and name the layer's "
            "options, such as batch_first and reverse, in each call that takes them."
        )

    def _check_options(self) -> None:
        """Checks what the functions would see late, under another name, or never."""
        directions = 1 + checks.boolean("bidirectional", self.bidirectional)
        checked_stack(self.num_layers, directions, self.batch_first, self.reverse)
        for name, rate in self._options(RATES).items():
            checks.dropout_rate(name, rate)
        checks.boolean("deterministic", self.deterministic)
        checks.float_dtype("param_dtype", self.param_dtype)
        if self.dtype is not None:
            checks.float_dtype("dtype", self.dtype)

    def _options(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def _has_dropout(self) -> bool:
        return any(map(may_drop, self._options(RATES).values()))

    def _new_params(self, key: Array, input_size: int, *initializers: Initializer) -> Params:
        options = self._options(self._init_options)
        options |= dict(zip(INITIALIZERS, initializers, strict=True))
        return _INIT[self._kind](key, input_size, dtype=self.param_dtype, **options)

    @classmethod
    def _structure_of(cls, params: Params) -> dict[str, Any]:
        """Validates `params`, and returns the options that it decides, `input_size` aside."""
        layout = read_layout(params, cls._kind)
        found = layout._asdict() | {"bidirectional": layout.directions == 2}
        return {name: found[name] for name in cls._init_options if name in found}

    def _run(
        self,
        params: Params,
        x: Any,
        state: Any,
        draw_key: Callable[[], Array],
        key: Array | None,
        deterministic: bool | None,
        **timing: Any,
    ) -> tuple[Array, Any]:
        # Neither framework checks what a checkpoint puts in, and the functions run any valid tree.
        for name, found in self._structure_of(params).items():
            if found != getattr(self, name):
                raise ValueError(
                    f"The layer has {name}={getattr(self, name)}, but its parameters are those "
                    f"of a layer with {name}={found}."
                )
        options = self._options(self._run_options)
        deterministic = self.deterministic if deterministic is None else deterministic
        if not checks.boolean("deterministic", deterministic) and self._has_dropout():
            options |= self._options(RATES)
            key = draw_key() if key is None else key
        if self.dtype is not None:
            dtype = checks.float_dtype("dtype", self.dtype)
            with jax.ensure_compile_time_eval():  # Constants stay so, and are packed only once.
                # A cast that changes nothing would copy some NumPy arrays and alias others.
                params = jax.tree.map(lambda a: a if a.dtype == dtype else cast(a, dtype), params)
            if checks.is_array(x) and checks.is_float(x):  # Token ids must still get their error.
                x = cast(checks.array("x", x), dtype)
        return _RUN[self._kind](params, x, state, key=key, **timing, **options)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class LSTM(Recurrent):
    proj_size: int | None = None
    use_peepholes: bool = False
    forget_bias: float = 1.0
    gate_activation: Activation = jax.nn.sigmoid

    _kind = "lstm"
    _init_options = (*Recurrent._init_options, "proj_size", "use_peepholes", "forget_bias")
    _run_options = (*Recurrent._run_options, "gate_activation")


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class GRU(Recurrent):
    gate_activation: Activation = jax.nn.sigmoid
    reset_after: bool = True

    _kind = "gru"
    _run_options = (*Recurrent._run_options, "gate_activation", "reset_after")


class RNN(Recurrent):
    _kind = "rnn"


def no_key_error(cause: str) -> ValueError:
    return ValueError(
        f"The layer's dropout needs a key, but {cause}. "
        "Pass key=..., or deterministic=True to evaluate."
    )
