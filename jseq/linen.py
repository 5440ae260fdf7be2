"""`LSTM`, `GRU` and `RNN` as Flax linen modules."""

import dataclasses
import re
from typing import Any

import jax
from flax import errors, linen
from jax.nn.initializers import zeros
from jax.typing import ArrayLike

from jseq._src.api import flax_options
from jseq._src.api.init import Initializer, glorot_uniform, orthogonal_per_gate
from jseq._src.core import checks
from jseq._src.core.params import CELL_NAME

__all__ = ["GRU", "LSTM", "RNN"]


class _LinenLayer(flax_options.Recurrent, linen.Module, kw_only=True):
    """Stores each cell as one variable, so that the "params" collection is the functional tree."""

    hidden_size: int = dataclasses.field(kw_only=False)
    kernel_init: Initializer = glorot_uniform
    recurrent_kernel_init: Initializer = orthogonal_per_gate
    bias_init: Initializer = zeros

    def __post_init__(self) -> None:
        self._check_options()
        super().__post_init__()

    @linen.compact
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
        if there is one, and otherwise draws from the "dropout" stream. `deterministic` overrides
        the layer's own flag for this call.
        """
        # Not `self.param`, which would trace the initialisers again on every call, and would let
        # spare layers and missing leaves pass unnoticed.
        if not self._cells():
            self._create_params(checks.array("x", x).shape)
        params = linen.unbox(self._cells())
        timing = {"lengths": lengths, "mask": mask, "resets": resets, "reset_state": reset_state}
        return self._run(params, x, state, self._next_dropout_key, key, deterministic, **timing)

    @linen.nowrap
    def _cells(self) -> dict[str, Any]:
        """The stored cells, less whatever a subclass keeps beside them."""
        stored = self.variables.get("params", {})
        return {name: cell for name, cell in stored.items() if re.fullmatch(CELL_NAME, name)}

    @linen.nowrap
    def _create_params(self, x_shape: checks.Shape) -> None:
        if not self.is_mutable_collection("params"):
            raise errors.ScopeParamNotFoundError("l0", "/" + "/".join(self.path))
        if len(x_shape) < 2 or x_shape[-1] == 0:
            raise ValueError(f"x must have a time axis and features, got shape {x_shape}.")
        key = self.make_rng("params")
        initializers = self._options(flax_options.INITIALIZERS).values()
        params = self._new_params(key, x_shape[-1], *initializers)
        for name, cell in params.items():
            self.put_variable("params", name, cell)

    @linen.nowrap
    def _next_dropout_key(self) -> jax.Array:
        try:
            return self.make_rng("dropout")
        except errors.InvalidRngError as error:
            raise flax_options.no_key_error('`apply` was given no rngs={"dropout": ...}') from error


class LSTM(flax_options.LSTM, _LinenLayer, kw_only=True):
    """`jseq.lstm` as a module, which infers its input width. Calling it returns `y, (h, c)`.

    `x` is `[T, *batch, I]` and `y` is `[T, *batch, D*H]`, or time comes after the batch axes with
    `batch_first`. `h` and `c` are `[L*D, *batch, H]`. With `proj_size`, `y` and `h` have that
    width in place of H.

    Attributes:
        hidden_size: H.
        batch_first: Required, because PyTorch and Flax default opposite ways.
        dtype: What `x` and the parameters are cast to for a call. By default they are promoted.
        param_dtype: The dtype in which the parameters are created.
        deterministic: Switches dropout off.

    The other options are those of `jseq.init_lstm` and `jseq.lstm`.

    >>> import jax, jax.numpy as jnp, jseq
    >>> layer = jseq.linen.LSTM(8, bidirectional=True, batch_first=True)
    >>> x = jnp.ones((4, 5, 3))
    >>> variables = layer.init(jax.random.key(0), x)
    >>> y, (h, c) = layer.apply(variables, x, lengths=[5, 2, 0, 3])
    >>> y.shape, h.shape, c.shape
    ((4, 5, 16), (2, 4, 8), (2, 4, 8))
    """


class GRU(flax_options.GRU, _LinenLayer, kw_only=True):
    """`jseq.gru` as a module, which infers its input width. Calling it returns `y, h`.

    `x` is `[T, *batch, I]` and `y` is `[T, *batch, D*H]`, or time comes after the batch axes with
    `batch_first`. `h` is `[L*D, *batch, H]`. The options are those of `jseq.init_gru` and
    `jseq.gru`, and those that `jseq.linen.LSTM` describes.

    >>> import jax, jax.numpy as jnp, jseq
    >>> layer = jseq.linen.GRU(8, num_layers=2, dropout=0.1, batch_first=False)
    >>> x = jnp.ones((5, 4, 3))
    >>> variables = layer.init(jax.random.key(0), x)
    >>> y, h = layer.apply(variables, x, rngs={"dropout": jax.random.key(1)})
    >>> y.shape, h.shape
    ((5, 4, 8), (2, 4, 8))
    """


class RNN(flax_options.RNN, _LinenLayer, kw_only=True):
    """`jseq.rnn` as a module, which infers its input width. Calling it returns `y, h`.

    `x` is `[T, *batch, I]` and `y` is `[T, *batch, D*H]`, or time comes after the batch axes with
    `batch_first`. `h` is `[L*D, *batch, H]`. The options are those of `jseq.init_rnn` and
    `jseq.rnn`, and those that `jseq.linen.LSTM` describes.

    >>> import jax, jax.numpy as jnp, jseq
    >>> layer = jseq.linen.RNN(8, activation=jax.nn.relu, batch_first=True)
    >>> (y, h), variables = layer.init_with_output(jax.random.key(0), jnp.ones((4, 5, 3)))
    >>> y.shape, h.shape, variables["params"]["l0"]["kernel"].shape
    ((4, 5, 8), (1, 4, 8), (3, 8))
    """
