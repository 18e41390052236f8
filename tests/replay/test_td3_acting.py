"""TD3 collects without torch on the fused engine, and acts there as its own `act` does."""

import numpy as np
from insides import bare_trainer

import corral


def test_both_engines_collect_the_same_steps_with_each_members_own_noise():
    own = {"hidden": (8, 16), "warm_up_steps": 0, "exploration_noise": (0.0, 0.5)}
    settings = {"env": "Pendulum-v1", "algo": "td3", "td3": own, "population": 2, "backend": "inline"}
    samples = []
    for engine in ("fused", "torch"):
        with bare_trainer(corral.Config(**settings, engine=engine)) as trainer:
            assert bool(trainer.learner.numpy_actor) == (engine == "fused")
            samples.append(trainer.collect().extras["sample"].copy())
    np.testing.assert_allclose(*samples, atol=1e-4)
    assert samples[0][0].std() < 0.3 < samples[0][1].std()
