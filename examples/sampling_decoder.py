"""A decoder that samples each letter and feeds it back, as a plain scan under `jseq.fuse`.

    python examples/sampling_decoder.py

It learns the names of the months, and then writes some.
"""

import calendar
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jseq

LETTERS, LENGTH, WIDTH = " abcdefghijklmnopqrstuvwxyz", 10, 96
WORDS = [name.lower() for name in calendar.month_name[1:]]

Params = dict[str, Any]


def init(key: jax.Array) -> Params:
    table, cell, head = jax.random.split(key, 3)
    return {
        "table": jax.random.normal(table, (len(LETTERS), 32)),
        "cell": jseq.init_gru(cell, 32, WIDTH)["l0"],
        "head": jax.random.normal(head, (WIDTH, len(LETTERS))) / WIDTH**0.5,
    }


def loss_of(params: Params, tokens: jax.Array) -> jax.Array:
    """`tokens` is `[T, B]`. With the letters given, the standard GRU serves."""
    before = jnp.pad(tokens[:-1], [(1, 0), (0, 0)])
    y, _ = jseq.gru({"l0": params["cell"]}, params["table"][before])
    return optax.softmax_cross_entropy_with_integer_labels(y @ params["head"], tokens).mean()


def sample(params: Params, key: jax.Array, count: int) -> jax.Array:
    def step(state: Any, _: None) -> Any:
        h, token, key = state
        key, now = jax.random.split(key)
        y, h = jseq.gru_step(params["cell"], params["table"][token], h)
        token = jax.random.categorical(now, y @ params["head"])
        return (h, token, key), token

    first = jnp.zeros((count, WIDTH)), jnp.zeros(count, int), key
    return jax.lax.scan(step, first, length=LENGTH)[1]


def trained(updates: int) -> Params:
    tokens = jnp.array([[LETTERS.index(letter) for letter in w.ljust(LENGTH)] for w in WORDS]).T
    params, optimizer = init(jax.random.key(0)), optax.adam(1e-2)

    @jax.jit
    def update(params: Params, moments: Any) -> Any:
        changes, moments = optimizer.update(jax.grad(loss_of)(params, tokens), moments)
        return optax.apply_updates(params, changes), moments

    moments = optimizer.init(params)
    for _ in range(updates):
        params, moments = update(params, moments)
    return params


def spelled(tokens: jax.Array) -> list[str]:
    return ["".join(LETTERS[token] for token in word).strip() for word in tokens.T.tolist()]


if __name__ == "__main__":
    arguments = trained(updates=200), jax.random.key(1), 8
    print(jseq.explain(jseq.fuse(sample), *arguments))
    print(*spelled(jax.jit(jseq.fuse(sample), static_argnums=2)(*arguments)))
