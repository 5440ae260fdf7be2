"""Lets jax2onnx trace a model that calls jseq.

It converts a jaxpr without lowering it, so it can take none of jseq's primitives, nor a choice by
platform. It has no reversed scan either. And while it traces, it replaces JAX's functions with
primitives of its own, so a trace made then must neither come from a cache nor enter one.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

REASON = "a model exported by jax2onnx must run without jseq"


def is_active() -> bool:
    # Its stand-in is a plain function, where JAX's own is a jitted one.
    return "jax2onnx" in sys.modules and not hasattr(jnp.tanh, "lower")


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, except for jax2onnx."""
    cached = jax.jit(function, **options)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (function if is_active() else cached)(*arguments)

    return call


def platform_dependent(*operands: Any, cpu: Callable[..., Any], default: Callable[..., Any]) -> Any:
    if is_active():
        return cpu(*operands)
    return lax.platform_dependent(*operands, cpu=cpu, default=default)


def scan(step: Callable[..., Any], state: Any, xs: Any, *, reverse: bool, **options: Any) -> Any:
    if not (reverse and is_active()):
        return lax.scan(step, state, xs, reverse=reverse, **options)
    flipped = functools.partial(jax.tree.map, lambda a: lax.rev(a, (0,)))
    state, ys = lax.scan(step, state, flipped(xs), **options)
    return state, flipped(ys)
