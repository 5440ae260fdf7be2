"""`enable`, `fuse` and `scan`: run the loops of existing code on their fastest back ends."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jseq._src.core import checks, requests
from jseq._src.core.requests import Ask, Request, Way
from jseq._src.dispatch import choose
from jseq._src.dispatch.choose import Implementation, Refusal
from jseq._src.jax_utils import onnx_tracing
from jseq._src.loops import hooks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_REQUESTS: dict[Implementation, Request] = {
    None: Ask.FASTEST,
    "native": Ask.NATIVE,
    "xla": Way.SCAN,
}


def enable(on: bool = True) -> None:
    """Fuses every loop that the process makes from now on, in any thread, until `enable(False)`.

    It is `jseq.fuse` round the whole program. A jitted function is traced again at its next call.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jseq
        >>> model, x = nn.RNN(nn.GRUCell(64)), jnp.ones((8, 20, 16))
        >>> variables = model.init(jax.random.key(0), x)
        >>> jseq.enable()
        >>> jseq.explain(model.apply, variables, x)[0].forward.runs_on
        'kernel'
        >>> jseq.enable(False)
    """
    if on := checks.boolean("on", on):
        hooks.install()
    requests.ask_everywhere(Ask.FASTEST if on else None)


def fuse(
    f: Callable[Arguments, Result], *, implementation: Implementation = None
) -> Callable[Arguments, Result]:
    """`f`, with every loop that is made during a call run on the fastest back end for a CPU.

    It calls `f` as it is, and computes what `f` does, up to rounding. A loop that would not gain,
    or that is compiled for a GPU, a TPU or `jax.export`, stays plain. `jax.jit`, `jax.grad` and
    `jax.vmap` may be inside it or outside. `jseq.explain` says what it has done.

    Args:
        f: any function. If it is a pytree, as an Equinox module is, so is the result, with the
            same leaves.
        implementation: None for the fastest; "xla" to leave every loop as it is; "native" to take
            jseq's back ends wherever they can run, and raise `NotImplementedError` where they
            cannot.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jseq
        >>> model, x = nn.RNN(nn.GRUCell(32)), jnp.ones((4, 20, 8))
        >>> variables = model.init(jax.random.key(0), x)
        >>> y = jax.jit(jseq.fuse(model.apply))(variables, x)
        >>> bool(jnp.allclose(y, model.apply(variables, x), atol=1e-5))
        True
    """
    checks.function("f", f)
    given: object = implementation
    if not isinstance(given, Way):
        choose.backends_named(implementation)
    fused = _Fused(f, given if isinstance(given, Way) else _REQUESTS[implementation])
    if jax.tree_util.is_tree_node(type(f)):
        if nnx := sys.modules.get("flax.nnx"):  # so that a module may hold it as it would hold `f`
            nnx.register_data_type(_Fused)
        return fused
    if inspect.isfunction(f) and "." in f.__qualname__:  # Equinox knows a method by its type.
        return functools.wraps(f, updated=())(lambda *args, **kwargs: fused(*args, **kwargs))
    return functools.wraps(f, updated=())(_FusedFunction(fused))


class _FusedFunction:
    """It binds as a function does. A function would pickle only as a decorator's result."""

    def __init__(self, fused: "_Fused") -> None:
        self._fused = fused

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._fused(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce_ex__(self, protocol: Any) -> Any:
        name = getattr(self, "__qualname__", "")
        has_taken_the_name = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if has_taken_the_name else super().__reduce_ex__(protocol)


@jax.tree_util.register_pytree_with_keys_class
class _Fused:
    """It has the leaves and the attributes of what it wraps."""

    def __init__(self, f: Callable[..., Any], request: Request) -> None:
        self.__wrapped__, self._request = f, request

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (lacking := hooks.install()) and self._request is Ask.NATIVE:
            raise Refusal(lacking)
        with requests.asking(self._request):
            return self.__wrapped__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling ask for such names before there is an `f`.
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Request]:
        return [(jax.tree_util.GetAttrKey("__wrapped__"), self.__wrapped__)], self._request

    @classmethod
    def tree_unflatten(cls, request: Request, children: list[Callable[..., Any]]) -> "_Fused":
        return cls(children[0], request)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    implementation: Implementation = None,
) -> tuple[Any, Any]:
    """`jax.lax.scan` under `jseq.fuse`, with the same arguments, results and errors.

    Example:
        >>> import jax.numpy as jnp, jseq
        >>> total, totals = jseq.scan(lambda total, x: (total + x,) * 2, 0.0, jnp.arange(4.0))
        >>> totals.tolist()
        [0.0, 1.0, 3.0, 6.0]
    """
    options = {"length": length, "unroll": unroll, "_split_transpose": _split_transpose}
    run = fuse(onnx_tracing.scan, implementation=implementation)
    return run(f, init, xs, reverse=reverse, **options)
