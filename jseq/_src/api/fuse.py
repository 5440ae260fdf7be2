"""`fuse` and `scan`: run the scans of existing code on their fastest back ends."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jseq._src.backends.costs import Way
from jseq._src.core import checks
from jseq._src.dispatch import choose
from jseq._src.dispatch.choose import Implementation
from jseq._src.dispatch.notes import AS_ASKED, Note
from jseq._src.jax_utils import onnx_tracing, trace_cache
from jseq._src.loops import primitive

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_CHECKING_KEYS = "jax_debug_key_reuse is on, and it can follow keys only through a plain scan"


def fuse(
    f: Callable[Arguments, Result], *, implementation: Implementation = None
) -> Callable[Arguments, Result]:
    """`f`, with every scan that it makes run on the fastest back end for a CPU.

    It computes what `f` does, up to rounding. A loop that would not gain, or that is compiled for
    a GPU, a TPU or `jax.export`, stays a plain scan. Put it inside `jax.grad`, and ask
    `jseq.explain` what it has done.

    Args:
        f: any function that JAX can trace, such as a Flax or Haiku model's `apply`. Arguments and
            results that are not arrays pass through as they are.
        implementation: None for the fastest; "xla" to leave every scan as it is; "native" to take
            jseq's back ends wherever they can run, and raise `NotImplementedError` where a loop
            has an operation that they lack.

    Example:
        >>> import flax.linen as nn, jax, jax.numpy as jnp, jseq
        >>> model, x = nn.RNN(nn.GRUCell(32)), jnp.ones((4, 20, 8))
        >>> variables = model.init(jax.random.key(0), x)
        >>> y = jax.jit(jseq.fuse(model.apply))(variables, x)
        >>> bool(jnp.allclose(y, model.apply(variables, x), atol=1e-5))
        True
    """
    checks.function("f", f)
    choice: Any = implementation  # Tests and benchmarks may name a way.
    if not isinstance(implementation, Way):
        choose.backends_named(implementation)
        choice = primitive.NATIVE if implementation == "native" else primitive.FASTEST

    @functools.wraps(f, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if implementation == "xla" or trace_cache.jit_is_disabled() or onnx_tracing.is_active():
            with Note(AS_ASKED, is_settled=True).scope():
                return f(*args, **kwargs)
        if jax.config.jax_debug_key_reuse:  # type: ignore[attr-defined]
            with Note(_CHECKING_KEYS, is_settled=True).scope():
                return f(*args, **kwargs)
        found: list[Any] = []

        def traced_results() -> list[Any]:
            # The arguments are closed over, so that whatever is concrete stays so.
            leaves, structure = jax.tree.flatten(f(*args, **kwargs))
            found[:] = structure, [None if _is_traced(a) else a for a in leaves]
            return list(filter(_is_traced, leaves))

        run: Callable[..., Any]
        if trace_cache.is_staging():
            run, captured = primitive.fused(traced_results, choice)
        else:
            with trace_cache.tracing_to_share():
                program, captured = primitive.fused(traced_results, choice)
            run = trace_cache.compiled(program, captured, ())
        arrays, (structure, leaves) = iter(run(captured)), found
        return structure.unflatten(next(arrays) if a is None else a for a in leaves)

    return fused


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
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
    run = fuse(onnx_tracing.scan, implementation=implementation)
    return run(f, init, xs, length=length, reverse=reverse, unroll=unroll)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)
