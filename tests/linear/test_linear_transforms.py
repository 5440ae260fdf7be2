"""`linear_recurrence` under JAX's transforms. Sharding is in `on_four_devices.py`."""

import functools
import re

import jax
import numpy as np
import oracle
import pytest
from harness import random_flags, sampled, stack
from jax.extend import core
from linear_problems import (
    assert_near,
    cotangents_for,
    gradients,
    in_form,
    problem,
    recurrence,
    run,
    training,
)

import jseq

BOTH = (False, True)


def expected_training(args, cotangents, flags, **options):
    return run(*args, **flags, **options), gradients(args, cotangents, **flags, **options)


def training_problem(*sizes, seed=0, **options):
    args = problem(*sizes, seed=seed, **options)
    return args, cotangents_for(run(*args), args[1].dtype), random_flags(args[1], seed)


def slope(function, args, direction):
    """The derivative of an analytic function, by a complex step."""
    moved = jax.tree.map(lambda a, d: a + 1e-30j * d, *oracle.widen((args, direction)))
    return jax.tree.map(lambda a: a.imag * 1e30, function(moved))


@pytest.mark.parametrize(
    "form, constant, reverse",
    [
        ("sequential", False, False),
        pytest.param("sequential", True, True, marks=pytest.mark.full),
        pytest.param("parallel", False, True, marks=pytest.mark.full),
    ],
)
def test_forward_mode_and_second_derivatives_ignore_padding(form, constant, reverse):
    args, _, flags = training_problem(4, constant=constant)
    direction = problem(4, constant=constant, seed=1)
    options = flags | {"reverse": reverse}

    def gradient(args):
        outputs = run(*args, **options)
        return outputs, gradients(args, tuple(2 * a for a in outputs), **options)

    expected = slope(gradient, args, direction)
    for array in (*args[constant:2], *direction[constant:2]):
        array[~flags["mask"]] = np.nan

    def loss(args):
        outputs = recurrence(*args, **options)
        return oracle.dot(outputs, outputs), outputs

    def derivatives(args, direction):
        first = jax.grad(loss, has_aux=True)
        second, tangents = jax.jvp(first, (args,), (direction,))[1]
        (twice_reversed,) = jax.vjp(lambda args: first(args)[0], args)[1](direction)
        return (tangents, second), twice_reversed

    assert_near(in_form(form, derivatives)(args, direction), (expected, expected[1]))


def test_hessian():
    a, b, *_ = problem(4, (), constant=True)
    hessian = jax.jit(jax.hessian(lambda a: jseq.linear_recurrence(a, b)[1].sum()))(a)
    assert_near(hessian, np.diag(6 * a * b[0] + 2 * b[1]))


@pytest.mark.parametrize("mapped", sampled(["a", "b", "state", "reset_state", "resets", "dy"], 2))
def test_vmap_over_one_argument(mapped):
    def named(seed):
        args, cotangents, flags = training_problem(4, (3,), constant=True, seed=seed)
        names = "a", "b", "state", "reset_state", "dy", "dfinal"
        return dict(zip(names, (*args, *cotangents), strict=True)) | flags

    def call(function, value):
        a, b, state, reset_state, dy, dfinal, mask, resets = (named(0) | {mapped: value}).values()
        return function((a, b, state, reset_state), (dy, dfinal), {"mask": mask, "resets": resets})

    values = [named(0)[mapped], named(1)[mapped][::-1]]
    got = jax.jit(jax.vmap(functools.partial(call, training), -1))(np.stack(values, -1))
    assert_near(got, stack([call(expected_training, value) for value in values]))


def test_gradient_of_checkpointed_vmap():
    problems = [training_problem(4, (2,), seed=seed) for seed in range(2)]

    def function(args, cotangents, flags):
        mapped = jax.checkpoint(functools.partial(jax.vmap(recurrence), **flags))
        outputs, pull_back = jax.vjp(mapped, *args)
        return outputs, pull_back(cotangents)

    expected = stack([expected_training(*each) for each in problems])
    assert_near(jax.jit(function)(*stack(problems)), expected)


@pytest.mark.full
def test_without_jit():
    args = training_problem(2, (2,))
    with jax.disable_jit():
        assert_near(training(*args[:2], {}), expected_training(*args[:2], {}))


@pytest.mark.parametrize("form, reverse", [("sequential", True), ("parallel", False)])
def test_export_with_symbolic_shapes(form, reverse):
    shapes = ("T, B, _", "T, B, _", "B, _", "_"), ("T, B, _", "B, _"), "T, B"
    types = jax.export.symbolic_args_specs(training_problem(), shapes)
    call = in_form(form, functools.partial(training, reverse=reverse), *types)
    for steps, rows in ((1, 1), (11, 3)):
        args = training_problem(steps, (rows,))
        assert_near(call(*args), expected_training(*args, reverse=reverse))


def test_a_serialised_program_has_a_gradient_and_serves_every_platform():
    args, cotangents, _ = training_problem(3, constant=True)
    export = jax.export.export(jax.jit(recurrence), platforms=["cpu", "cuda", "rocm", "tpu"])
    call = jax.export.deserialize(export(*args).serialize(vjp_order=1)).call
    outputs, pull_back = jax.vjp(call, *args)
    assert_near((outputs, pull_back(cotangents)), expected_training(args, cotangents, {}))


@pytest.mark.parametrize("platform, loops", [("cpu", 2), ("cuda", 0), ("tpu", 0)])
def test_only_the_cpu_steps_through_time(platform, loops):
    lowered = jax.jit(training).trace(*training_problem(4)).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("stablehlo.while") == loops


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("constant", BOTH)
@pytest.mark.parametrize("flagged", BOTH)
def test_gradient_is_the_recurrence_backwards_and_saves_only_a_and_h(constant, flagged):
    args, cotangents, flags = training_problem(20, (5,), 30, constant=constant)
    a, b, state, _ = args
    flags = flags if flagged else {}

    pull_back = jax.eval_shape(lambda: jax.vjp(functools.partial(recurrence, **flags), *args)[1])
    saved = [leaf for leaf in jax.tree.leaves(pull_back) if leaf.size > state.size]
    assert [(leaf.shape, leaf.dtype) for leaf in saved] == [(b.shape, a.dtype)] * (2 - constant)

    program = jax.make_jaxpr(training)(args, cotangents, flags).jaxpr
    runs = [e for e in equations(program) if e.primitive.name == "jseq_linear_recurrence"]
    assert [e.params["order"].reverse for e in runs] == [False, True]


@pytest.mark.cpu
def test_the_loop_copies_no_whole_sequence():
    """It works in place, and a copy for each step would make its time quadratic in T."""
    lowered = jax.jit(training).lower(*training_problem(77, (2,), 50))  # too wide for machine code
    program = lowered.compile({"xla_backend_optimization_level": 3}).as_text()
    inner_computations = program.partition("\nENTRY")[0]
    assert "dynamic-update-slice" in inner_computations
    assert not re.search(r"f32\[77,\S* copy\(", inner_computations)
