"""Both kinds of dropout: their rates, which may be traced, and their masks."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jseq._src.core import checks
from jseq._src.core.checks import Shape
from jseq._src.core.dtypes import arithmetic_dtype, cast


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Concrete:
    """A rate that is part of the compiled program."""

    rate: float


class Dropout(NamedTuple):
    """A call's dropout, as a tree to pass through `jit`. A rate that is known to be 0 is None."""

    key: Any = None
    between: _Concrete | Array | None = None
    recurrent: _Concrete | Array | None = None

    def between_layers(self, layer: int, x: Array) -> Array:
        """The input of `layer`, which is not the first."""
        if self.between is None:
            return x
        kept, share = self._draw(self.between, (0, layer), x.shape, x.dtype)
        return jnp.where(kept, x / share, 0)

    def recurrent_mask(self, layer: int, shape: Shape, dtype: np.dtype) -> Array | None:
        """What `h` is multiplied by on its way into the recurrent product."""
        if self.recurrent is None:
            return None
        kept, share = self._draw(self.recurrent, (1, layer), shape, dtype)
        return kept.astype(dtype) / share

    def _draw(
        self, rate: _Concrete | Array, stream: tuple[int, int], shape: Shape, dtype: np.dtype
    ) -> tuple[Array, Any]:
        """Which elements are kept, and what to divide them by. Streams are independent."""
        key = jax.random.fold_in(jax.random.fold_in(self.key, stream[0]), stream[1])
        if isinstance(rate, _Concrete):
            return jax.random.bernoulli(key, np.float32(1 - rate.rate), shape), 1 - rate.rate
        if not jnp.issubdtype(dtype, jnp.inexact):
            dtype = jnp.result_type(float)
        wide = arithmetic_dtype(rate, np.zeros((), jnp.finfo(dtype).dtype))
        share = 1 - jnp.clip(cast(rate, wide), 0, 1)
        kept = jax.random.bernoulli(key, cast(share, np.float32), shape)
        return kept, cast(jnp.where(share == 0, 1, share), dtype)


def checked_dropout(num_layers: int, key: Any, dropout: Any, recurrent: Any = 0.0) -> Dropout:
    between = _checked_rate("dropout", dropout, key)
    recurrent = _checked_rate("recurrent_dropout", recurrent, key)
    if key is not None:
        checks.random_key(key)
    if between is not None and num_layers == 1:
        checks.warn("dropout acts between layers, so with a single layer it has no effect.")
    return Dropout() if between is None and recurrent is None else Dropout(key, between, recurrent)


def may_drop(rate: Any) -> bool:
    return isinstance(rate, jax.core.Tracer) or bool(np.any(rate))


def _checked_rate(name: str, value: Any, key: Any) -> _Concrete | Array | None:
    rate = checks.dropout_rate(name, value)
    if not may_drop(rate):
        return None
    if key is None:
        given = f"{name}={rate}" if isinstance(rate, float) else f"A traced {name}, even of 0,"
        raise ValueError(f"{given} needs a key. Pass key=..., or {name}=0.0 to evaluate.")
    return _Concrete(rate) if isinstance(rate, float) else rate
