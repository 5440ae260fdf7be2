"""`LSTM`, `GRU` and `RNN` as Flax NNX modules. `fuse` is `jseq.fuse`."""

import dataclasses
from typing import Any, Self

import jax
from jax.nn.initializers import zeros
from jax.typing import ArrayLike

try:
    from flax import errors, nnx
except (ImportError, AttributeError) as error:  # Flax uses JAX's private names, which come and go.
    raise ImportError(
        f"jseq.nnx needs flax.nnx, which does not import on JAX {jax.__version__} ({error}). "
        "Upgrade Flax, or if it is the newest, go back to an earlier JAX: "
        f'pip install --upgrade flax, or pip install "jax<{jax.__version__}". '
        "jseq's functions need no Flax."
    ) from error

from jseq._src import pickles
from jseq._src.api import flax_options
from jseq._src.api.fuse import fuse
from jseq._src.api.init import Initializer, glorot_uniform, orthogonal_per_gate
from jseq._src.core import checks
from jseq._src.core.dtypes import cast, common_dtype, on_device
from jseq._src.core.params import Params, as_dicts

__all__ = ["GRU", "LSTM", "RNN", "fuse"]

_INITIAL_VALUE_OPTIONS = (*flax_options.INITIALIZERS, "forget_bias")


@dataclasses.dataclass(eq=False, repr=False)
class _Layer(flax_options.Recurrent, nnx.Module):
    """Holds each cell as an attribute, so that the layer's state is the functional tree."""

    input_size: int
    hidden_size: int
    _: dataclasses.KW_ONLY
    # Not kept: they would be part of the graph definition, and two layers made by equal
    # initialisers would compile apart.
    kernel_init: dataclasses.InitVar[Initializer] = glorot_uniform
    recurrent_kernel_init: dataclasses.InitVar[Initializer] = orthogonal_per_gate
    bias_init: dataclasses.InitVar[Initializer] = zeros
    keep_rngs: dataclasses.InitVar[bool] = True
    rngs: dataclasses.InitVar[nnx.Rngs]

    def __post_init__(
        self,
        kernel_init: Initializer,
        recurrent_kernel_init: Initializer,
        bias_init: Initializer,
        keep_rngs: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self._check_options()
        self._hold_traced_rates(vars(self))
        _check_rngs(rngs)
        initializers = kernel_init, recurrent_kernel_init, bias_init
        self._hold_params(self._new_params(rngs["params"](), self.input_size, *initializers))
        self._hold_dropout_stream(rngs if keep_rngs else None)

    @classmethod
    def from_params(
        cls,
        params: Params,
        *,
        batch_first: bool,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """Validates a parameter tree and makes a layer of it.

        Args:
            params: A tree as `init_lstm`, `init_gru`, `init_rnn` or an importer returns it.
                Sizes, layers, directions, bias, projection and peepholes are read off it.
            batch_first: Whether `x` is `[*batch, T, I]` rather than `[T, *batch, I]`.
            rngs: The source of dropout's keys. Without it the layer holds no RNG state.
            **options: The constructor's other options. `param_dtype` casts the parameters.

        >>> import jax, jseq
        >>> params = jseq.init_lstm(jax.random.key(0), 3, 8, num_layers=2)
        >>> layer = jseq.nnx.LSTM.from_params(params, batch_first=True, dropout=0.1)
        >>> layer.input_size, layer.hidden_size, layer.num_layers
        (3, 8, 2)
        """
        structure = cls._structure_of(params) | {"input_size": params["l0"]["kernel"].shape[0]}
        if decided := sorted(options.keys() & {*structure, *_INITIAL_VALUE_OPTIONS}):
            raise TypeError(f"from_params takes no {', '.join(decided)}: params decides that.")
        if "reset_state" in options:
            raise TypeError(
                "a layer holds no reset_state. Pop it from the options, and pass it to each call."
            )
        if rngs is not None:
            _check_rngs(rngs)
        params = as_dicts(params)
        if options.get("param_dtype") is not None:
            params = cast(params, checks.float_dtype("param_dtype", options["param_dtype"]))
        keep_rngs = options.get("keep_rngs", True)
        options |= structure | {"param_dtype": common_dtype(params), "keep_rngs": False}
        layer = nnx.eval_shape(lambda: cls(batch_first=batch_first, rngs=nnx.Rngs(0), **options))
        layer._hold_traced_rates(options)  # `eval_shape` has left only their shapes.
        layer._hold_params(on_device(params))
        layer._hold_dropout_stream(rngs if keep_rngs else None)
        return layer

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: Any = None,
        mask: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_state: Any = None,
        key: jax.Array | None = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, Any]:
        """Runs the layer over `x` and returns `(y, state)`.

        The arguments from `x` to `reset_state` are those of `jseq.lstm`. Dropout uses `key`
        if there is one, and otherwise draws from the layer's stream. `deterministic` overrides
        the layer's own flag for this call.
        """
        params = self._stored_params()
        timing = {"lengths": lengths, "mask": mask, "resets": resets, "reset_state": reset_state}
        return self._run(params, x, state, self._next_dropout_key, key, deterministic, **timing)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout off and on."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _stored_params(self) -> Params:
        return {name: c._arrays() for name, c in vars(self).items() if isinstance(c, _Cell)}

    def _hold_params(self, params: Params) -> None:
        for name, cell in params.items():
            setattr(self, name, _Cell({leaf: nnx.Param(value) for leaf, value in cell.items()}))

    def _hold_traced_rates(self, options: dict[str, Any]) -> None:
        """Other options are part of the graph definition, out of which a tracer would leak."""
        for name in flax_options.RATES:
            if isinstance(options.get(name), jax.core.Tracer):
                setattr(self, name, nnx.data(options[name]))

    def _hold_dropout_stream(self, rngs: nnx.Rngs | None) -> None:
        # A stream's integer state would stop plain `jax.grad`, so hold none that is not needed.
        stream = getattr(rngs, "dropout", None) if self._has_dropout() else None
        self.dropout_rngs = nnx.data(None if stream is None else stream.fork())

    def _next_dropout_key(self) -> jax.Array:
        if self.dropout_rngs is None:
            raise flax_options.no_key_error("the layer holds no RNG stream")
        try:
            return self.dropout_rngs()
        except errors.TraceContextError as error:
            raise flax_options.no_key_error(
                "a JAX transform has closed over the layer, so its RNG stream cannot advance"
            ) from error


class _Cell(nnx.Dict):
    """The parameters of one layer in one direction."""

    def _arrays(self) -> dict[str, jax.Array]:
        # `nnx.tabulate` adds a private attribute, and breaks public methods such as `items`.
        return {leaf: self[leaf][...] for leaf in self if not leaf.startswith("_")}


def _check_rngs(rngs: object) -> None:
    if not isinstance(rngs, nnx.Rngs):
        raise TypeError(f"rngs must be an nnx.Rngs, got {checks.describe(rngs)}.")


@dataclasses.dataclass(eq=False, repr=False)
class LSTM(flax_options.LSTM, _Layer):
    """`jseq.lstm` with its parameters. Calling it returns `y, (h, c)`.

    `x` is `[T, *batch, I]` and `y` is `[T, *batch, D*H]`, or time comes after the batch axes with
    `batch_first`. `h` and `c` are `[L*D, *batch, H]`. With `proj_size`, `y` and `h` have that
    width in place of H.

    Args:
        input_size: I.
        hidden_size: H.
        batch_first: Required, because PyTorch and Flax default opposite ways.
        dtype: What `x` and the parameters are cast to for a call. By default they are promoted.
        param_dtype: The dtype in which the parameters are stored.
        deterministic: Switches dropout off. `train()`, `eval()` and `nnx.view` set it.
        keep_rngs: If false, the layer holds no RNG state, and dropout takes `key` at each call.
        rngs: Its "params" stream initialises the layer, and its "dropout" stream is forked.

    The other options are those of `jseq.init_lstm` and `jseq.lstm`.

    >>> import jax.numpy as jnp, jseq
    >>> from flax import nnx
    >>> layer = jseq.nnx.LSTM(3, 8, bidirectional=True, batch_first=True, rngs=nnx.Rngs(0))
    >>> y, (h, c) = layer(jnp.ones((4, 5, 3)), lengths=[5, 2, 0, 3])
    >>> y.shape, h.shape, c.shape
    ((4, 5, 16), (2, 4, 8), (2, 4, 8))
    """


@dataclasses.dataclass(eq=False, repr=False)
class GRU(flax_options.GRU, _Layer):
    """`jseq.gru` with its parameters. Calling it returns `y, h`.

    `x` is `[T, *batch, I]` and `y` is `[T, *batch, D*H]`, or time comes after the batch axes with
    `batch_first`. `h` is `[L*D, *batch, H]`. The options are those of `jseq.init_gru` and
    `jseq.gru`, and those that `jseq.nnx.LSTM` describes.

    >>> import jax.numpy as jnp, jseq
    >>> from flax import nnx
    >>> layer = jseq.nnx.GRU(3, 8, num_layers=2, dropout=0.1, batch_first=False, rngs=nnx.Rngs(0))
    >>> y, h = layer(jnp.ones((5, 4, 3)))
    >>> y.shape, h.shape
    ((5, 4, 8), (2, 4, 8))
    """


@dataclasses.dataclass(eq=False, repr=False)
class RNN(flax_options.RNN, _Layer):
    """`jseq.rnn` with its parameters. Calling it returns `y, h`.

    `x` is `[T, *batch, I]` and `y` is `[T, *batch, D*H]`, or time comes after the batch axes with
    `batch_first`. `h` is `[L*D, *batch, H]`. The options are those of `jseq.init_rnn` and
    `jseq.rnn`, and those that `jseq.nnx.LSTM` describes.

    >>> import jax, jax.numpy as jnp, jseq
    >>> from flax import nnx
    >>> layer = jseq.nnx.RNN(3, 8, activation=jax.nn.relu, batch_first=True, rngs=nnx.Rngs(0))
    >>> y, h = layer(jnp.ones((4, 5, 3)))
    >>> y.shape, h.shape
    ((4, 5, 8), (1, 4, 8))
    """


pickles.publish(__name__)
