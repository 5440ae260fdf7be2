"""`prepare` changes where the weights lie, and nothing that a caller can see but the time."""

import re

import harness
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    assert_same,
    cotangents_for,
    kernels_called,
    problem,
    random_flags,
    sequence_function,
)
from implementations import MAIN_IMPLEMENTATIONS, on_every_isa

import jseq
from jseq._src.backends.cpu.compiler.printer import bytecode_in

# Each gate fills three strips but for two columns.
HIDDEN = 46


def packed_problem(kind="lstm", steps=4, batch=3, hidden=HIDDEN, **structure):
    params, x, state = problem(kind, steps, batch, 5, hidden, **structure)
    prepared = jseq.prepare(params)
    assert prepared.packed
    return params, prepared, x, state


@pytest.mark.parametrize("implementation", on_every_isa(MAIN_IMPLEMENTATIONS))
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_values_are_the_oracles(kind, implementation):
    params, prepared, x, state = packed_problem(kind, layers=2, bidirectional=True)
    flags = random_flags(x)
    outputs = jax.jit(sequence_function(kind, implementation))(prepared, x, state, **flags)
    assert_close(outputs, oracle.run(kind, params, x, state, **flags))


@pytest.mark.kernel
@pytest.mark.parametrize("batch, hidden", [(1, 256), (7, 300)])
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_threads_share_out_the_packed_units(kind, batch, hidden):
    params, prepared, x, _ = packed_problem(kind, 12, batch, hidden, bias=batch > 1)
    outputs = sequence_function(kind, "native")(prepared, x, reverse=True)
    assert_close(outputs, oracle.run(kind, params, x, None, reverse=True))


@pytest.mark.cpu
@pytest.mark.parametrize("steps, batch", [(1, 1), (4, 3)])
def test_the_kernel_reads_the_packed_matrices_where_they_lie(steps, batch):
    _, *args = packed_problem(steps=steps, batch=batch)
    assert kernels_called(sequence_function("lstm"), *args) == {"forward"}
    program = jax.jit(jseq.lstm).lower(*args).compile().as_text()
    assert "packed = true" in program
    assert not re.search(rf"f32\[\d+,{4 * HIDDEN}\]", program)


@pytest.mark.parametrize("implementation", MAIN_IMPLEMENTATIONS)
def test_derivatives_pass_through(implementation):
    params, _, x, state = packed_problem()
    function = sequence_function("lstm", implementation)
    cotangents = cotangents_for(oracle.run("lstm", params, x, state))

    @jax.jit
    def gradients(*args):
        return jax.vjp(lambda p, *rest: function(jseq.prepare(p), *rest), *args)[1](cotangents)

    assert_close(
        gradients(params, x, state), oracle.gradients("lstm", params, x, state, cotangents)
    )


@pytest.mark.cpu
def test_an_update_of_the_prepared_tree_is_that_of_the_parameters():
    params, prepared, x, state = packed_problem("gru")

    def descend(params):
        function = sequence_function("gru", "native")
        grads = jax.grad(lambda p: jnp.sum(function(p, x, state)[0] ** 2))(params)
        return jax.tree.map(lambda leaf, grad: leaf - 0.01 * grad + 0.01, params, grads)

    expected = oracle.run("gru", jax.device_get(jax.jit(descend)(params)), x, state)
    assert_close(jseq.gru(jax.jit(descend)(prepared), x, state, implementation="native"), expected)


@pytest.mark.cpu
def test_an_ensemble_is_mapped():
    members = [packed_problem(seed=seed) for seed in range(2)]
    _, _, x, state = members[0]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *(m[1] for m in members))
    y, _ = jax.vmap(sequence_function("lstm", "native"), (0, None, None))(stacked, x, state)
    assert_close(y, np.stack([oracle.run("lstm", m[0], x, state)[0] for m in members]))
    with pytest.raises(ValueError, match=r"params\['l0'\]\['kernel'\] must have shape"):
        jseq.lstm(stacked, x)


def test_an_exported_program_unpacks():
    params, prepared, x, state = packed_problem()
    exported = jax.export.export(jax.jit(lambda x: jseq.lstm(prepared, x, state)))(x)
    assert_close(exported.call(x), oracle.run("lstm", params, x, state))


def test_a_tree_that_was_cast_afterwards_runs_as_the_cast_parameters():
    params, prepared, x, state = packed_problem()
    params, prepared = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (params, prepared))
    widened = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), params)
    assert_close(jseq.lstm(prepared, x, state), oracle.run("lstm", widened, x, state))


def test_options_that_need_the_scan_still_work():
    params, prepared, x, state = packed_problem()
    options = {"recurrent_dropout": 0.5, "key": jax.random.key(0)}
    assert_close(jseq.lstm(prepared, x, state, **options), jseq.lstm(params, x, state, **options))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "kind, steps, hidden, dtype",
    [("lstm", 4, 46, jnp.bfloat16), ("gru", 4, 17, jnp.bfloat16), ("lstm", 4, 33, np.float16),
     ("gru", 4, 17, np.float32), ("lstm", 100, 17, np.float32)],
)  # fmt: skip
def test_half_precision_and_odd_sizes_are_packed(kind, steps, hidden, dtype):
    params, x, state = problem(kind, steps, 3, 6, hidden)
    params, x = jax.tree.map(lambda leaf: leaf.astype(dtype), (params, x))
    prepared, run = jseq.prepare(params), jax.jit(sequence_function(kind, "native"))
    assert prepared.packed and {a.dtype for a in jax.tree.leaves(prepared)} == {x.dtype}
    # A long call does better to unpack than to multiply by so much filling.
    assert ("packed = true" in run.lower(prepared, x, state).as_text()) == (steps < 100)
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-5)
    assert_close(run(prepared, x, state), oracle.run(kind, params, x, state), tolerance)


@pytest.mark.kernel
@pytest.mark.quick(6)
@pytest.mark.parametrize("batch, hidden", [(3, HIDDEN), (1, 48), (2, 300)])
@pytest.mark.parametrize("kind, structure, options", harness.VARIANTS)
def test_a_variant_is_packed_too(kind, structure, options, batch, hidden):
    params, prepared, x, state = packed_problem(
        kind, 9, batch, hidden, bidirectional=hidden < 100, **structure
    )
    program = jax.jit(sequence_function(kind, "native", **options)).lower(prepared, x, state)
    assert " in strips" in bytecode_in(program)[0]
    expected = oracle.run(kind, params, x, state, **options)
    assert_close(program.compile()(prepared, x, state), expected)


@pytest.mark.cpu
def test_derivatives_pass_through_a_variant():
    params, _, x, state = packed_problem(projection=19)
    native, definition = (sequence_function("lstm", name) for name in ("native", "xla"))
    gradients = harness.gradient_of(lambda p, *rest: native(jseq.prepare(p), *rest))
    assert_close(
        jax.jit(gradients)(params, x, state), harness.gradient_of(definition)(params, x, state)
    )


VARIANTS = [
    ("lstm", {"activation": jax.nn.relu}),
    ("lstm", {"gate_activation": jax.nn.hard_sigmoid}),
    ("gru", {"reset_after": False}),
]


def layer_of(kind, params, **options):
    return getattr(jseq.nnx, kind.upper()).from_params(params, batch_first=False, **options)


def test_an_argument_overrides_a_layers_option_even_if_it_is_the_default():
    params, x, _ = problem("gru")
    held = {"activation": jax.nn.relu, "reverse": True, "reset_after": False}
    defaults = {"activation": jnp.tanh, "reverse": False, "reset_after": True}
    prepared = jseq.prepare(layer_of("gru", params, **held))
    for given in ({}, {"reverse": False}, defaults):
        expected = oracle.run("gru", params, x, **(held | given))
        assert_close(jseq.gru(prepared, x, **given), expected)
    with pytest.raises(ValueError, match=r"prepared from those of jseq\.gru"):
        jseq.lstm(prepared, x)


@pytest.mark.parametrize("kind", ["lstm", "rnn"])
def test_a_float_dtype_casts_the_parameters(kind):
    params, _, _ = problem(kind)
    expected = jseq.prepare(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params))
    for source in (params, jseq.prepare(params), layer_of(kind, params, dtype=jnp.float16)):
        assert_same(jseq.prepare(source, dtype="bfloat16").cells, expected.cells)


def test_float64_is_not_packed_since_the_kernel_lacks_it():
    with jax.enable_x64():
        assert not jseq.prepare(problem("lstm")[0], dtype="float64").packed


def test_float64_without_x64_warns():
    params = problem("lstm")[0]
    for call in (
        lambda: jseq.prepare(params, dtype="float64"),
        lambda: jseq.init_gru(jax.random.key(0), 3, 4, dtype=np.float64),
    ):
        with pytest.warns(UserWarning, match="dtype=float64 is taken for float32") as caught:
            assert {leaf.dtype.name for leaf in jax.tree.leaves(call())} == {"float32"}
        assert caught[0].filename == __file__


def test_nothing_shares_memory_with_numpy_parameters():
    def aligned(a):  # JAX takes such an array without a copy.
        memory = np.empty(a.nbytes + 64, np.uint8)
        start = -memory.ctypes.data % 64
        view = memory[start : start + a.nbytes].view(a.dtype).reshape(a.shape)
        view[...] = a
        return view

    params, x, _ = problem("gru")
    changing = jax.tree.map(aligned, params)
    prepared, layer = jseq.prepare(changing), layer_of("gru", changing)
    jax.tree.map(lambda a: a.fill(0), changing)
    assert_close([jseq.gru(prepared, x), layer(x)], [oracle.run("gru", params, x)] * 2)


def test_preparing_leaves_the_parameters_alone_and_can_be_repeated():
    params, prepared, _, state = packed_problem(layers=2)
    assert_same(params, problem("lstm", 4, 3, 5, HIDDEN, layers=2)[0])
    assert_same(jseq.prepare(prepared), prepared)
    assert_same(jseq.zero_state(prepared, (3,)), jax.tree.map(np.zeros_like, state))


@pytest.mark.parametrize(
    "use",
    [
        lambda served: jseq.nnx.LSTM.from_params(served, batch_first=False),
        lambda served: jseq.lstm_step(served, np.ones((2, 3)), (np.ones((2, 4)),) * 2),
    ],
)
def test_what_takes_only_plain_parameters_says_so(use):
    with pytest.raises(TypeError, match=r"got a Prepared\. Use the parameters that it was made"):
        use(jseq.prepare(jseq.init_lstm(jax.random.key(0), 3, 4)))


def test_mistakes_are_named():
    params, prepared, x, _ = packed_problem()
    with pytest.raises(ValueError, match=r"Expected GRU .* prepared from those of jseq\.lstm"):
        jseq.gru(prepared, x)
    with pytest.raises(ValueError, match="lacks 'recurrent_kernel'"):
        jseq.prepare({"l0": {"kernel": params["l0"]["kernel"]}})
    with pytest.raises(TypeError, match="got a Prepared"):
        jseq.unroll(jseq.lstm_step, prepared, x, jseq.zero_state(prepared, (3,)))
