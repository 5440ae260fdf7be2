"""Turns a JAX forward function into a trial for each task."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.cases import Arrays, Case, Data, make_data
from bench.contenders import COMPARED_LEAVES, Trial, streaming

# Returns `y`, and the final state as a tuple where the contender gives one.
Forward = Callable[[Data], tuple[jax.Array, Any]]


def compile_timed(function: Callable, *args: Any) -> tuple[Callable, float]:
    """`jit(function)` compiled for `args`, and the time to trace, lower and compile it."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, time.perf_counter() - start


def jitted_trial(function: Callable, *args: Any, read: Callable[[Any], Arrays]) -> Trial:
    compiled, seconds = compile_timed(function, *args)
    enqueue = functools.partial(compiled, *args)
    return Trial(lambda: jax.block_until_ready(enqueue()), read, seconds, enqueue)


def squared_sum(y: jax.Array) -> jax.Array:
    return jnp.sum(y.astype(jnp.float32) ** 2)


def read_y(result: tuple) -> Arrays:
    return {"y": np.asarray(result[0]).astype(np.float32)}


def read_gradients(grads: dict) -> Arrays:
    return {
        f"{name}/{leaf}": np.asarray(cell[leaf]).astype(np.float32)
        for name, cell in grads.items()
        for leaf in COMPARED_LEAVES
    }


def device_data(case: Case) -> Data:
    data = make_data(case)
    special = {"mixed": ("float32", "bfloat16"), "int8": ("float32", "float32")}
    param_dtype, x_dtype = map(jnp.dtype, special.get(case.dtype, [case.dtype] * 2))
    params = jax.tree.map(lambda leaf: leaf.astype(param_dtype), data.params)
    return jax.device_put(data._replace(params=params, x=data.x.astype(x_dtype)))


def recurrent_trial(
    case: Case, forward: Forward, prepare: Callable = lambda params: params, constant: bool = False
) -> Trial:
    data = device_data(case)
    data = data._replace(params=prepare(data.params))
    if case.streamed:
        return _streamed_trial(forward, data, constant)
    if constant:
        return jitted_trial(
            lambda rest: forward(rest._replace(params=data.params)),
            data._replace(params={}),
            read=read_y,
        )

    if case.task == "inference":
        return jitted_trial(lambda *fields: forward(Data(*fields)), *data, read=read_y)

    def loss(params: dict, rest: Data) -> jax.Array:
        return squared_sum(forward(rest._replace(params=params))[0])

    return jitted_trial(jax.grad(loss), data.params, data._replace(params={}), read=read_gradients)


def _streamed_trial(forward: Forward, data: Data, constant: bool) -> Trial:
    @jax.jit
    def served(params: Any, x: jax.Array, state: Any) -> Any:
        return forward(Data(data.params if constant else params, x, state, None, None))

    params, x = None if constant else data.params, np.array(data.x)

    def step(state: Any) -> tuple[np.ndarray, Any]:
        y, state = served(params, x, state)
        return np.asarray(y), state

    return Trial(streaming(step, data.state), lambda y: read_y((y,)))
