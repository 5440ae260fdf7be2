"""No back end ignores a parameter of a primitive: it computes with it, or leaves the loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_same, normal
from jax import lax
from jax.extend.core import Primitive
from jax.extend.core.primitives import sin_p
from jax.interpreters import mlir
from loops.small_loops import H, W, X, each_way, gradient_of, run_on, ways_in

import jseq
from jseq._src.backends.costs import Way

pytestmark = pytest.mark.cpu


def loop_of(update):
    return lambda h, x: lax.scan(lambda h, x: (update(h, x),) * 2, h, x)[1]


# Like a sine of some later JAX, which has gained a parameter.
later_sin_p = Primitive(sin_p.name)
later_sin_p.def_abstract_eval(lambda a, **_: a)
mlir.register_lowering(
    later_sin_p, mlir.lower_fun(lambda a, *, phase: jnp.sin(a + (phase or 0)), False)
)

UNREAD = {
    "update_jaxpr": lambda h, x: jnp.tanh(h @ W + x).at[:, :2].apply(jnp.cos),
    "precision": lambda h, x: jnp.tanh(jnp.dot(h, W, precision="F64_F64_F64") + x),
    "accuracy": lambda h, x: lax.tanh(h @ W + x, accuracy=lax.Tolerance(ulps=9)),
    "phase": lambda h, x: later_sin_p.bind(h @ W + x, phase=1.0),
}


@each_way
@pytest.mark.parametrize("parameter", UNREAD)
def test_a_parameter_that_no_rule_reads_is_named(way, parameter):
    with pytest.raises(NotImplementedError, match=f"sets {parameter}"):
        jax.jit(jseq.fuse(loop_of(UNREAD[parameter]), implementation=way)).lower(H, X)


@pytest.mark.parametrize("parameter", ["update_jaxpr", "precision", "phase"])
def test_and_by_default_the_loop_is_the_scan(parameter):
    f = loop_of(UNREAD[parameter])
    lowered = jax.jit(jseq.fuse(f)).lower(H, X)
    assert not ways_in(lowered)
    assert_same(lowered.compile()(H, X), jax.jit(f)(H, X))


@each_way
def test_a_new_parameter_that_is_none_costs_nothing(way):
    f = loop_of(lambda h, x: later_sin_p.bind(h @ W + x, phase=None))
    assert_close(run_on(way, jseq.fuse(f, implementation=way), H, X), jax.jit(f)(H, X))


def test_outside_the_kernels_core_xla_reads_it():
    way = Way.KERNEL
    f = loop_of(lambda h, x: jnp.tanh(h @ W + x.at[:, 1].apply(jnp.cos)))
    assert_close(run_on(way, jseq.fuse(f, implementation=way), H, X), jax.jit(f)(H, X))


@each_way
def test_a_product_is_made_in_its_out_dtype(way):
    def update(h, x):
        small = (100 * jnp.tanh(h + x)).astype(np.int8)
        return lax.mul(small, small // 3, out_dtype=np.float32) / 1024

    f = loop_of(update)
    assert_close(run_on(way, jseq.fuse(f, implementation=way), H, X[:1]), jax.jit(f)(H, X[:1]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_fill_value_is_rounded_to_its_dtype(dtype):
    def update(h, _):
        table, beyond = jnp.ones((3, 6), dtype), 7 * (h[:, 0] > -9)
        return jnp.take(table, beyond, 0, mode="fill", fill_value=0.1).astype(np.float32)

    got = run_on(Way.KERNEL, jseq.fuse(loop_of(update), implementation="native"), H, X)
    assert_same(got, np.full(X.shape, dtype(0.1), np.float32))


@pytest.mark.parametrize("width", [200, 300])
@pytest.mark.parametrize("implementation", [None, "native"])
def test_an_argmax_has_its_index_dtype(width, implementation):
    scores = np.zeros((2, width), np.float32)
    scores[0, 100] = scores[1, -1] = 1
    f = loop_of(lambda h, _: h + lax.argmax(h, 1, np.uint8)[:, None])
    assert_same(jseq.fuse(f, implementation=implementation)(scores, X), f(scores, X))


def test_an_argmin_of_a_multiply_add_is_not_made_twice():
    """XLA may fuse the multiply-add in one copy and not in the other, if it optimises."""

    def f(levels, h, xs):
        def step(h, x):
            h = 0.7 * h + 0.3 * x
            return h, jnp.argmin((0.8 * h[:, None] - levels) ** 2, -1)

        return lax.scan(step, h, xs)[1]

    rng = np.random.default_rng(0)
    args = np.float32([-0.7, 0.9]), normal(rng, 8), normal(rng, 200, 8)
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    got = jax.jit(jseq.fuse(f, implementation="native"), compiler_options=options)(*args)
    assert_same(got, f(*args))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, bool])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_by_a_matrix_of_integers(dtype, transposed):
    """`@` does not promote its operands, so quantised weights reach the product as they are."""
    matrix = np.round(3 * W).astype(int).astype(dtype)
    scale = 1 / np.float32(abs(matrix.astype(float)).max())

    def f(h, x, matrix):
        return loop_of(lambda h, x: jnp.tanh(h @ (matrix.T if transposed else matrix) * scale + x))(
            h, x
        )

    fused = jseq.fuse(f, implementation=Way.KERNEL)
    for transform in (lambda f: f), gradient_of:
        got = run_on(Way.KERNEL, transform(fused), H, X, matrix)
        assert_close(got, jax.jit(transform(f))(H, X, matrix.astype(np.float32)))


@pytest.mark.parametrize("name", ["set", "add"])
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_write_with_no_index_covers_the_whole_array(name, is_mapped):
    """The kernel refuses it."""

    def write(h, x):
        return getattr(h.at[:], name)(0.5 * h + x)

    def f(x):
        step = jax.vmap(write) if is_mapped else write
        return lax.scan(lambda h, x: (step(h, x), None), H, x)[0]

    expected = np.float64(H)
    for x in X:
        expected = (0.5 + (name == "add")) * expected + x
    got = run_on(Way.MACHINE_CODE, jseq.fuse(f, implementation=Way.MACHINE_CODE), X)
    np.testing.assert_allclose(got, expected, atol=1e-5)
