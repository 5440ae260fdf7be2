"""An actor-critic agent learns a T-maze, which no agent without memory can solve.

    python examples/recurrent_agent.py

The first observation of an episode says which way to turn at the end of a corridor of random
length. The agent acts one step at a time inside `lax.scan`, then learns from the whole rollout in
one call. Both pass `resets`, so episodes may begin and end anywhere in a rollout.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jseq

NUM_MAZES = 64
ROLLOUT_STEPS = 32
HIDDEN_SIZE = 32
SHORTEST, LONGEST = 3, 8
LEFT, RIGHT, FORWARD = range(3)
DISCOUNT = 0.95
UPDATES_PER_REPORT = 25

Params = dict[str, Any]
State = tuple[jax.Array, jax.Array]

optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-2))


class Mazes(NamedTuple):
    """A batch of environments. Each field is `[B]`."""

    goal: jax.Array  # LEFT or RIGHT
    distance: jax.Array  # steps to the junction
    is_new: jax.Array  # the agent has not acted in this episode yet


class Rollout(NamedTuple):
    """What happened. Each field is `[T, B, ...]`."""

    observations: jax.Array
    resets: jax.Array  # this step opens an episode: the step before it was `done`
    actions: jax.Array
    logits: jax.Array
    rewards: jax.Array
    done: jax.Array


def new_mazes(key: jax.Array) -> Mazes:
    goal_key, distance_key = jax.random.split(key)
    return Mazes(
        goal=jax.random.randint(goal_key, (NUM_MAZES,), LEFT, RIGHT + 1),
        distance=jax.random.randint(distance_key, (NUM_MAZES,), SHORTEST, LONGEST + 1),
        is_new=jnp.ones(NUM_MAZES, bool),
    )


def observe(mazes: Mazes) -> jax.Array:
    """`[B, 3]`: a sign to the left, a sign to the right, and whether this is the junction."""
    signs = [mazes.is_new & (mazes.goal == side) for side in (LEFT, RIGHT)]
    return jnp.stack([*signs, mazes.distance == 0], axis=-1).astype(jnp.float32)


def move(mazes: Mazes, actions: jax.Array, key: jax.Array) -> tuple[Mazes, jax.Array, jax.Array]:
    """Returns the next mazes, rewards and `done`. A finished maze is replaced by a new one."""
    done = (mazes.distance == 0) & (actions != FORWARD)
    advances = (mazes.distance > 0) & (actions == FORWARD)
    rewards = jnp.select([done, advances], [actions == mazes.goal, 0.0], -0.1)  # a wall hurts
    moved = Mazes(mazes.goal, mazes.distance - advances, jnp.zeros_like(done))
    mazes = jax.tree.map(lambda new, old: jnp.where(done, new, old), new_mazes(key), moved)
    return mazes, rewards, done


def init_agent(key: jax.Array) -> Params:
    return {
        "lstm": jseq.init_lstm(key, 3, HIDDEN_SIZE),
        "policy": jnp.zeros((HIDDEN_SIZE, 3)),
        "value": jnp.zeros(HIDDEN_SIZE),
    }


def agent(
    params: Params, observations: jax.Array, state: State, resets: jax.Array
) -> tuple[jax.Array, jax.Array, State]:
    """Action logits `[T, B, 3]`, values `[T, B]` and the next state, for one step or for many."""
    y, state = jseq.lstm(params["lstm"], observations, state, resets=resets)
    return y @ params["policy"], y @ params["value"], state


def act(
    params: Params, mazes: Mazes, state: State, key: jax.Array
) -> tuple[tuple[Mazes, State], Rollout]:
    """Plays `ROLLOUT_STEPS` steps, giving the agent a sequence of length 1 each time."""

    def step(carry: tuple[Mazes, State], key: jax.Array) -> tuple[tuple[Mazes, State], Rollout]:
        mazes, state = carry
        action_key, maze_key = jax.random.split(key)
        observations, resets = observe(mazes), mazes.is_new
        (logits,), _, state = agent(params, observations[None], state, resets[None])
        actions = jax.random.categorical(action_key, logits)
        mazes, rewards, done = move(mazes, actions, maze_key)
        return (mazes, state), Rollout(observations, resets, actions, logits, rewards, done)

    return jax.lax.scan(step, (mazes, state), jax.random.split(key, ROLLOUT_STEPS))


def loss_fn(params: Params, rollout: Rollout, first_state: State) -> jax.Array:
    """Replays the rollout from the state in which it began. Its last step only lends its value."""
    logits, values, _ = agent(params, rollout.observations, first_state, rollout.resets)

    def discount(later: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        reward, done = step
        now = reward + DISCOUNT * jnp.where(done, 0, later)
        return now, now

    outcomes = rollout.rewards[:-1], rollout.done[:-1]
    _, returns = jax.lax.scan(discount, jax.lax.stop_gradient(values[-1]), outcomes, reverse=True)
    advantages = returns - values[:-1]
    log_policy = jax.nn.log_softmax(logits[:-1])
    log_chosen = jnp.sum(log_policy * jax.nn.one_hot(rollout.actions[:-1], 3), axis=-1)
    entropy = -jnp.sum(jnp.exp(log_policy) * log_policy, axis=-1)
    actor = -log_chosen * jax.lax.stop_gradient(advantages) - 0.02 * entropy
    return jnp.mean(actor + 0.5 * advantages**2)


@jax.jit
def update(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
    """Acts, then learns. Also returns the counts of episodes won and of episodes finished."""
    params, opt_state, mazes, first_state = carry
    (mazes, state), rollout = act(params, mazes, first_state, key)
    updates, opt_state = optimizer.update(
        jax.grad(loss_fn)(params, rollout, first_state), opt_state
    )
    counts = jnp.array([jnp.sum(rollout.rewards > 0), jnp.sum(rollout.done)])
    return (optax.apply_updates(params, updates), opt_state, mazes, state), counts


def train(reports: int = 12, seed: int = 0) -> Iterator[float]:
    """Yields the share of episodes won during each `UPDATES_PER_REPORT` updates."""
    agent_key, maze_key, key = jax.random.split(jax.random.key(seed), 3)
    params = init_agent(agent_key)
    state = jseq.zero_state(params["lstm"], (NUM_MAZES,))
    carry = params, optimizer.init(params), new_mazes(maze_key), state
    for keys in jax.random.split(key, (reports, UPDATES_PER_REPORT)):
        carry, counts = jax.lax.scan(update, carry, keys)
        won, finished = counts.sum(axis=0).tolist()
        yield won / max(finished, 1)


def main() -> None:
    print(f"A T-maze with {SHORTEST} to {LONGEST} steps from the sign to the turn. Chance is 50%.")
    for report, won in enumerate(train(), start=1):
        bar = "#" * round(40 * won)
        print(f"  update {report * UPDATES_PER_REPORT:3}  {bar:.<40} {won:4.0%} won", flush=True)


if __name__ == "__main__":
    main()
