"""Recurrent PPO in the style of PureJaxRL: the environments and all of training are in one `jit`.

Actions are continuous and episodes end on a clock, so that rounding cannot divert an episode.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from jax import lax, random

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


class Puck(NamedTuple):
    """It is to be pushed to the origin. The agent sees where it is, and not how fast it moves."""

    position: jax.Array
    velocity: jax.Array
    steps_left: jax.Array


def reset(key):
    place, clock = random.split(key)
    return Puck(*random.normal(place, (2, 2)), random.randint(clock, (), 5, 50))


def push(key, puck, force):
    velocity = 0.95 * puck.velocity + 0.1 * jnp.tanh(force)
    puck = Puck(puck.position + 0.1 * velocity, velocity, puck.steps_left - 1)
    reward, done = -0.1 * (puck.position**2).sum(), puck.steps_left == 0
    return jax.tree.map(functools.partial(jnp.where, done), reset(key), puck), reward, done


class ScannedRNN(nn.Module):
    @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, h, inputs):
        x, resets = inputs
        return nn.GRUCell(h.shape[-1])(jnp.where(resets[:, None], 0, h), x)


class ActorCritic(nn.Module):
    @nn.compact
    def __call__(self, h, observations, resets):
        width = h.shape[-1]
        h, y = ScannedRNN()(h, (nn.relu(nn.Dense(width)(observations)), resets))
        mean = nn.Dense(2)(nn.tanh(nn.Dense(width)(y)))
        value = nn.Dense(1)(nn.tanh(nn.Dense(width)(y)))[..., 0]
        return h, mean, self.param("log_std", nn.initializers.zeros, (2,)), value


class Transition(NamedTuple):
    observation: jax.Array
    reset: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


def log_prob(action, mean, log_std):
    return jax.scipy.stats.norm.logpdf(action, mean, jnp.exp(log_std)).sum(-1)


def advantages_of(path, last_value):
    def step(carry, now):
        advantage, next_value = carry
        discount = GAMMA * (1 - now.done)
        advantage = now.reward + discount * (next_value + LAMBDA * advantage) - now.value
        return (advantage, now.value), advantage

    return lax.scan(step, (jnp.zeros_like(last_value), last_value), path, reverse=True, unroll=16)[
        1
    ]


def loss_of(params, h, path, advantages):
    _, mean, log_std, value = ActorCritic().apply(params, h[0], path.observation, path.reset)
    value_loss = ((value - path.value - advantages) ** 2).mean()
    ratio = jnp.exp(log_prob(path.action, mean, log_std) - path.log_prob)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages).mean()
    return 0.5 * value_loss - gain - 0.01 * log_std.sum()


def make_train(updates, steps, hidden, epochs, minibatches, envs=64):
    def act(carry, key):
        state, h, pucks, resets = carry
        noise, world = random.split(key)
        h, mean, log_std, value = state.apply_fn(
            state.params, h, pucks.position[None], resets[None]
        )
        action = mean[0] + jnp.exp(log_std) * random.normal(noise, (envs, 2))
        moved, reward, done = jax.vmap(push)(random.split(world, envs), pucks, action)
        likelihood = log_prob(action, mean[0], log_std)
        now = Transition(pucks.position, resets, action, likelihood, value[0], reward, done)
        return (state, h, moved, done), now

    def learn(state, minibatch):
        loss, grads = jax.value_and_grad(loss_of)(state.params, *minibatch)
        return state.apply_gradients(grads=grads), loss

    def update(carry, key):
        acting, shuffling = random.split(key)
        first_h = carry[1]
        (state, h, pucks, resets), path = lax.scan(act, carry, random.split(acting, steps))
        *_, value = state.apply_fn(state.params, h, pucks.position[None], resets[None])
        batch = first_h[None], path, advantages_of(path, value[0])

        def epoch(state, key):
            order = random.permutation(key, envs).reshape(minibatches, -1)
            return lax.scan(learn, state, jax.tree.map(lambda a: a[:, order].swapaxes(0, 1), batch))

        state, losses = lax.scan(epoch, state, random.split(shuffling, epochs))
        return (state, h, pucks, resets), (losses, path.reward.mean())

    def train(key):
        weights, world, training = random.split(key, 3)
        pucks = jax.vmap(reset)(random.split(world, envs))
        h, resets, network = jnp.zeros((envs, hidden)), jnp.zeros(envs, bool), ActorCritic()
        state = TrainState.create(
            apply_fn=network.apply,
            params=network.init(weights, h, pucks.position[None], resets[None]),
            tx=optax.chain(optax.clip_by_global_norm(0.5), optax.adam(2.5e-4, eps=1e-5)),
        )
        return lax.scan(update, (state, h, pucks, resets), random.split(training, updates))[1]

    return train


def trainer(tiny):
    if tiny:
        return make_train(updates=2, steps=12, hidden=64, epochs=2, minibatches=2)
    return make_train(updates=2, steps=128, hidden=128, epochs=4, minibatches=4)


def ppo(tiny):
    return functools.partial(jax.jit(trainer(tiny)), random.key(0))


def ppo_seeds(tiny):
    return functools.partial(jax.jit(jax.vmap(trainer(tiny))), random.split(random.key(0), 3))
