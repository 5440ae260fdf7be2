import jax
import numpy as np
import pytest
import sampling_decoder
import world_model

import jseq

pytestmark = [pytest.mark.cpu, pytest.mark.full]


def test_the_world_model_learns_on_the_kernel_from_the_scans_own_draws(capsys):
    model, key = world_model.WorldModel(), jax.random.key(0)
    losses = world_model.train(jseq.fuse(model.apply), 60)
    assert capsys.readouterr().out.count("kernel") == 2
    assert losses[-1] < losses[0] / 5

    params = jax.jit(model.init)({"params": key, "latent": key}, *world_model.episodes(key, 2, 1))
    data, latent = jax.random.split(jax.random.split(key, 60)[0])
    plain = jax.jit(model.apply)(
        params, *world_model.episodes(data, 48, 16), rngs={"latent": latent}
    )
    np.testing.assert_allclose(losses[0], plain, rtol=1e-4)


def test_the_decoder_writes_the_months_that_the_scan_does():
    arguments = sampling_decoder.trained(200), jax.random.key(1), 40
    fused = jseq.fuse(sampling_decoder.sample)
    assert jseq.explain(fused, *arguments)[0].forward.runs_on in ("kernel", "machine code")
    words = sampling_decoder.spelled(fused(*arguments))
    assert words == sampling_decoder.spelled(sampling_decoder.sample(*arguments))
    assert sum(word in sampling_decoder.WORDS for word in words) >= 38 and len(set(words)) > 6
