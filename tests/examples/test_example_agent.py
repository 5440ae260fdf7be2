import re

import jax
import numpy as np
import oracle
import pytest
import recurrent_agent as example


def test_acting_by_steps_equals_replaying_the_rollout():
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(example.init_agent, jax.random.key(0))
    state = (np.empty((1, example.NUM_MAZES, example.HIDDEN_SIZE)),) * 2
    params, state = jax.tree.map(
        lambda a: rng.uniform(-0.4, 0.4, a.shape).astype(np.float32), (shapes, state)
    )
    # Half of the mazes are in mid-episode, so the passed state matters.
    index = np.arange(example.NUM_MAZES, dtype=np.int32)
    mazes = example.Mazes(goal=index % 2, distance=index % 5, is_new=index < len(index) // 2)
    (_, last_state), rollout = jax.device_get(
        jax.jit(example.act)(params, mazes, state, jax.random.key(1))
    )

    assert rollout.done[:-1].sum() > example.NUM_MAZES
    np.testing.assert_array_equal(rollout.resets[1:], rollout.done[:-1])
    np.testing.assert_array_equal(rollout.observations[..., :2].any(axis=-1), rollout.resets)
    y, expected_state = oracle.run(
        "lstm", params["lstm"], rollout.observations, state, resets=rollout.resets
    )
    replayed, _, _ = jax.jit(example.agent)(params, rollout.observations, state, rollout.resets)
    np.testing.assert_allclose(rollout.logits, y @ params["policy"], atol=1e-5)
    np.testing.assert_allclose(replayed, y @ params["policy"], atol=1e-5)
    np.testing.assert_allclose(last_state, expected_state, atol=1e-5)


@pytest.mark.full
def test_the_agent_goes_from_chance_to_solving_the_maze(capsys):
    example.main()
    won = [int(percent) for percent in re.findall(r"(\d+)% won", capsys.readouterr().out)]
    assert won[0] < 65
    assert won[-1] >= 95
