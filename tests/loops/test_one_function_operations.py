"""Every primitive that one function accepts compiles inside its marked loop, and is right there.

As a program, it does the compiling, since XLA's way to fail here may be to abort.
"""

import functools
import inspect
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import run_python
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from loops.small_loops import FUZZED, run_on, ways_in

import jseq
from jseq._src.backends.costs import Way

pytestmark = [pytest.mark.cpu, FUZZED]


def named(names, arguments):
    found = (name for name in names.split() if hasattr(lax, name))
    return {name: lambda a, name=name: getattr(lax, name)(*arguments(a)) for name in found}


def whole(a):
    return (9 * a).astype(np.int32)


def key_of(a):
    return jax.random.key(whole(a).ravel()[0])


# Each takes a matrix of numbers between 0 and 1.
OPERATIONS = {
    **named(
        """abs acos asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma erf
        erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p log2 logistic neg
        one_minus_square round rsqrt sign sin sinh sqrt square stop_gradient tan tanh""",
        lambda a: (a,),
    ),
    **named("acosh", lambda a: (2 + a,)),
    **named(
        "add atan2 div eq ge gt le lt max min mul ne nextafter pow rem sub", lambda a: (a, 1.1 - a)
    ),
    **named("clamp fma fmuladd", lambda a: (a, a * a, 1 + a)),
    **named("bitwise_not clz population_count", lambda a: (whole(a),)),
    **named(
        "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic shift_right_logical",
        lambda a: (whole(a), whole(1 - a)),
    ),
    **named("cumlogsumexp cummax cummin cumprod cumsum", lambda a: (a, 1)),
    **named("argmax argmin", lambda a: (a, 1, np.int32)),
    **named("reduce_max reduce_min reduce_prod reduce_sum", lambda a: (a, [1])),
    **named("reduce_and reduce_or reduce_xor", lambda a: (whole(a), [1])),
    **named("reduce_precision", lambda a: (a, 5, 3)),
    **named("integer_pow", lambda a: (a, 3)),
    **named("polynomial", lambda a: (a, [a, 2 * a, 1 + a])),
    "empty": lambda a: lax.empty(a.shape, a.dtype).at[:].set(a),
    "slope": jax.grad(lambda a: (a * jnp.sin(a)).sum()),
    "polyval": lambda a: jnp.polyval(a[0, :3], a),
    "total order": lambda a: sum(
        jnp.searchsorted(a[0, :1], a, side, method="compare_all") for side in ("left", "right")
    ),
    "bits": lambda a: lax.bitcast_convert_type(a.astype(np.float32), np.uint8)[..., -1],
    "layouts": lambda a: jnp.tile(jnp.pad(jnp.stack(jnp.unstack(a)).T[::-1], 1), 2),
    "split": lambda a: jnp.concatenate(jnp.split(a, [1], 1)[::-1], 1),
    "copy": lambda a: checkpoint_name(jnp.copy(a), "copy") + jnp.arange(a.shape[1]),
    "windows": lambda a: lax.dynamic_update_slice(a, a[whole(a)[0, 0]][None], whole(a)[0, :2]),
    "gather": lambda a: a[0][whole(a)],
    "scatter": lambda a: a[0, :9].at[whole(a)[0, :3]].add(1).at[whole(a)[0, :1]].set(0),
    "product": lambda a: a[:, :3] @ a[:, :3].T,
    "platform": lambda a: lax.platform_dependent(a, cpu=jnp.sin, default=jnp.cos),
    "draws": lambda a: jax.random.uniform(jax.random.split(key_of(a))[1], a.shape, a.dtype),
    "folded key": lambda a: jax.random.key_data(jax.random.fold_in(jax.random.clone(key_of(a)), 1)),
}


def loop(names, first):
    """Each operation has a state of its own, so that none can be moved out of the loop."""

    def step(state, _):
        results = {name: OPERATIONS[name](state[name]) for name in names}
        return {name: state[name] + 0 * a.ravel()[0] for name, a in results.items()}, results

    return lax.scan(step, dict.fromkeys(names, first), length=2)[1]


def is_accepted(name, first):
    fused = jseq.fuse(functools.partial(loop, [name]), implementation=Way.ONE_FUNCTION)
    try:
        jax.jit(fused).lower(first)
    except NotImplementedError:
        return False
    return True


def check(names, first):
    f = functools.partial(loop, names)
    lowered = jax.jit(jseq.fuse(f, implementation=Way.ONE_FUNCTION)).lower(first)
    program = lowered.compile()
    # XLA ignores the mark on a loop that calls a library.
    assert ways_in(lowered) == {Way.ONE_FUNCTION} and "custom-call" not in program.as_text()
    got = program(first)
    for name, expected in jax.jit(f)(first).items():
        np.testing.assert_allclose(got[name], expected, 1e-5, 1e-6, err_msg=name)


@pytest.mark.full
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_is_accepted_compiles(dtype):
    refused = re.findall(r"(.+) is refused", run_python(__file__, dtype))
    assert set(refused) <= {"digamma", "lgamma"}


@pytest.mark.parametrize("streams", [{}, {"num_streams": 2}])
def test_draws_are_accepted_and_exact(streams):
    if streams.keys() - inspect.signature(jax.random.bits).parameters.keys():
        pytest.skip("this JAX draws one stream")

    def f(keys):
        def step(h, key):
            bits = jnp.asarray(jax.random.bits(key, h.shape, np.uint32, **streams))
            return 3 * h + bits.reshape(-1, *h.shape).sum(0), bits

        return lax.scan(step, jnp.zeros((2, 3), np.uint32), keys)

    keys = jax.random.split(jax.random.key(0), 5)
    got = run_on(Way.ONE_FUNCTION, jseq.fuse(f, implementation=Way.ONE_FUNCTION), keys)
    jax.tree.map(np.testing.assert_array_equal, got, f(keys))


if __name__ == "__main__":
    with jax.enable_x64(sys.argv[1] == "float64"):
        first = np.random.default_rng(0).uniform(0.1, 0.9, (3, 40)).astype(sys.argv[1])
        accepted = [name for name in OPERATIONS if is_accepted(name, first)]
        print(*(f"{name} is refused" for name in OPERATIONS if name not in accepted), sep="\n")
        check(accepted, first)
