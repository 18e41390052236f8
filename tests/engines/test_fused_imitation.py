"""The kernel of imitation, and a teacher on the fused engine, give what torch gives."""

import numpy as np
import pytest
from gymnasium import spaces
from mask_envs import MIXED, Menu
from needs import need_module
from test_fused_equals_autograd import assert_same_movement, turned_round, updates_on_both_engines
from toys import Sampled

import corral

pytestmark = pytest.mark.filterwarnings("ignore:This env has no time limit")


@pytest.mark.filterwarnings("ignore:.*Casting input x")
@pytest.mark.parametrize(
    ("actions", "run", "option"),
    [
        (spaces.Box(-1, 2, (5,)), {"memory": "gru"}, {"max_gradient_norm": (0.01, 9)}),
        (MIXED, {"memory": "lstm", "action_mask": True, "symmetry": turned_round}, {}),
        (spaces.Discrete(5), {}, {"learning_rate": (1e-3, 1e-2)}),
    ],
    ids=["bounded", "mixed", "choice"],
)
def test_a_student_after_several_updates(actions, run, option, tmp_path):
    need_module("corral.fused._baseline")
    observations, masked = spaces.Box(-1, 2, (3,)), run.get("action_mask")
    env = (lambda: Menu(actions=actions)) if masked else (lambda: Sampled(observations, actions))
    rash = {"fragment_steps": 16, "learning_rate": 0.3}  # So that some of its actions lie on their bounds.
    usual = {"backend": "inline", "num_envs": 1, "steps": 16, "action_mask": masked, "out": tmp_path}
    teacher = corral.load(
        corral.train(corral.Config(env=env, memory="gru", memory_size=3, ppo=rash, **usual)).folder
    )
    own = {"fragment_steps": 100, "minibatch": 35, "sequence_steps": 5, "epochs": 2, **option}
    run = run | ({"memory_size": 19} if "memory" in run else {})
    start, ours, reference = updates_on_both_engines(
        observations, actions, 3, algo="imitate", teacher=teacher, imitate=own, max_episode_steps=7, **run
    )
    assert_same_movement(start, ours, reference)
    assert ours.keys() == reference.keys()
    for name in {
        "imitation_loss",
        "value_loss",
        "action_error",
        "agreement",
        "env.teacher_memory",
    } & ours.keys():
        np.testing.assert_allclose(ours[name], reference[name], rtol=1e-3, atol=1e-5, err_msg=name)
