"""What users' code and envs may do on the CPU without a thought, they may also do on a GPU."""

import warnings

import numpy as np
import pytest
import torch
from insides import bare_trainer
from own_algorithm import PenalisedGradient
from senses import FindTheSquare
from tensor_toys import Aiming

import corral
from corral.policy.torch.graphs import Graphed

pytestmark = pytest.mark.gpu
SMALL = {"hidden": (8,), "fragment_steps": 4, "epochs": 2, "minibatches": 2}
ON_THE_GPU = {"env": Aiming, "env_kwargs": {"device": "cuda:0"}, "num_envs": 4, "backend": "inline"}


def trained(**chosen):
    with bare_trainer(corral.Config(**chosen)) as trainer:
        for _ in range(2):
            trainer.learn(trainer.collect())
    assert trainer.learner.read_state()["optimiser_steps"].min() > 3
    return trainer


class WithAConstant(PenalisedGradient):
    def loss(self, batch):
        return super().loss(batch) * torch.tensor([2.0], device=batch.target.device)[0]


def test_a_loss_that_waits_runs_without_a_graph_and_is_named():
    with pytest.warns(corral.CorralWarning, match=r"test_habits.py:\d+ waits for the GPU"):
        trained(**ON_THE_GPU, algo=WithAConstant, algo_settings={"fragment_steps": 4, "minibatch": 8})


def test_a_warning_is_not_lost_while_waits_are_looked_for():
    def doubled(values):
        warnings.warn("from the user's code", stacklevel=1)
        return 2 * values

    function = Graphed(doubled, "cuda:0")
    for _ in range(2):  # Waits are looked for in the second call.
        with pytest.warns(UserWarning, match="from the user's code"):
            function(torch.ones(3, device="cuda:0"))


class Observant(Aiming):
    """It has no `device`, and notes how its steps would be rounded."""

    seen = set()

    def __init__(self, num_envs):
        self._inner = Aiming(num_envs, device="cuda:0")
        for name in ("num_envs", "metadata", "single_observation_space", "reset"):
            setattr(self, name, getattr(self._inner, name))

    def step(self, actions):
        self.seen.add(torch.backends.cuda.matmul.allow_tf32)
        return self._inner.step(actions)


def test_a_simulators_device_is_found_and_its_arithmetic_is_left_alone():
    chosen = {"env": Observant, "num_envs": 4, "backend": "inline", "loop": "worker", "precision": "tf32"}
    assert trained(**chosen, ppo=SMALL).device == "cuda:0"
    assert Observant.seen == {False}


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_torchs_newer_flag_for_tf32_may_have_been_set():
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        trained(**ON_THE_GPU, ppo=SMALL)
        assert products.fp32_precision == "tf32"
    finally:
        products.fp32_precision = before


@pytest.mark.parametrize(
    "learning",
    [
        {"ppo": SMALL},
        {
            "algo": "dqn",
            "dqn": {"fragment_steps": 4, "batch": 8, "warm_up_steps": 0, "updates_per_step": 0.25},
        },
    ],
    ids=["fragments", "replay"],
)
def test_depth_pictures_of_sixteen_bits_are_learned_from(learning):
    chosen = {"env": FindTheSquare, "env_kwargs": {"layout": "millimetres"}, "channels": (4,), "num_envs": 3}
    trainer = trained(**chosen, **learning, population=2, workers=2, backend="inline")
    assert trainer.learner.engine.device == "cuda:0"


DISTRIBUTIONAL = {
    "hidden": (8,),
    "fragment_steps": 4,
    "batch": 8,
    "warm_up_steps": 0,
    "critic_atoms": 51,
    "normalise_rewards": True,
}


def state_after(**chosen):
    return trained(**chosen, threads=1).learner.read_state()


def test_a_distributional_critic_learns_the_same_bits_twice():
    chosen = {**ON_THE_GPU, "algo": "sac", "sac": DISTRIBUTIONAL | {"updates_per_step": 0.25}}
    np.testing.assert_equal(state_after(**chosen), state_after(**chosen))


@pytest.mark.hardware
def test_an_inline_env_draws_on_the_gpu_from_the_runs_seed_and_not_from_the_users():
    def cues_and_next_draw(users_seed):
        torch.manual_seed(users_seed)
        envs = corral.make_vec(**ON_THE_GPU | {"num_envs": 64})
        cues, _ = envs.reset(seed=5)
        envs.close()
        return cues.tolist(), torch.rand(3, device="cuda").tolist()

    (first, after), (second, _) = cues_and_next_draw(1), cues_and_next_draw(2)
    torch.manual_seed(1)
    assert first == second and after == torch.rand(3, device="cuda").tolist()


@pytest.mark.parametrize(
    "chosen",
    [
        {
            **ON_THE_GPU,
            "env_kwargs": {"device": "cuda:0", "camera": True},
            "channels": (4,),
            "population": 2,
            "ppo": SMALL,
        },
        {
            **ON_THE_GPU,
            "algo": "td3",
            "td3": {
                "hidden": (8,),
                "fragment_steps": 4,
                "batch": 8,
                "warm_up_steps": 0,
                "updates_per_step": 0.25,
            },
        },
        {
            "env": FindTheSquare,
            "channels": (4,),
            "num_envs": 2,
            "backend": "inline",
            "device": "cpu",
            "ppo": SMALL,
        },
    ],
    ids=["pictures", "replay", "on the CPU"],
)
def test_a_gpu_as_torchs_default_device_changes_nothing(chosen):
    """Genesis makes it so."""
    usual = state_after(**chosen)
    torch.set_default_device("cuda")
    try:
        np.testing.assert_equal(state_after(**chosen), usual)
    finally:
        torch.set_default_device(None)


class CountingPasses(torch.nn.Module):
    passes = 0

    def __init__(self, space):
        super().__init__()

    def forward(self, pictures):
        CountingPasses.passes += 1
        return pictures[:, 0, 0] / 255


def test_a_gpu_encodes_thousands_of_pictures_in_the_passes_that_a_few_take():
    def passes(rows):
        before = CountingPasses.passes
        chosen = {**ON_THE_GPU, "env_kwargs": {"device": "cuda:0", "camera": True}, "num_envs": rows}
        trained(**chosen, encoder=CountingPasses, ppo=SMALL)
        return CountingPasses.passes - before

    assert passes(1024) == passes(64)
