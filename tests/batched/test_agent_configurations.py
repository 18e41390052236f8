"""Every key of a task's rsl_rl or rl_games configuration is taken, or listed at the start."""

import dataclasses
import re

import pytest
import torch
from needs import need_module

import corral

pytestmark = pytest.mark.filterwarnings("ignore::corral.CorralWarning")
ALGORITHM = {"clip_param": 0.2, "num_learning_epochs": 1, "num_mini_batches": 2}


class Robot:
    """A task for rsl_rl, with the configuration that it is given."""

    num_actions, max_episode_length, device = 1, 5, "cpu"

    def __init__(self, num_envs, train_cfg):
        self.num_envs, self.train_cfg = num_envs, train_cfg() if callable(train_cfg) else train_cfg
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long)

    def get_observations(self):
        vectors = {name: torch.zeros(self.num_envs, 2) for name in ("policy", "critic")}
        return vectors | {"camera": torch.zeros(self.num_envs, 3, 16, 16, dtype=torch.uint8)}

    def step(self, actions):
        ends = torch.zeros(self.num_envs, dtype=torch.bool)
        return self.get_observations(), torch.ones(self.num_envs), ends, {"time_outs": ends}


class Styled(corral.PPO):
    def rewards(self, batch):
        return batch.reward


def started(config):
    """The run's settings, and the keys that it lists as not taken."""
    with corral.Training(config) as training:
        listed = re.search("Corral has no (.*), which the task", training.run.assumed["defaults"])
        return training.config, set(re.findall(r"([\w.]+)=", listed[1] if listed else ""))


@pytest.fixture
def robot(config):
    def start(train_cfg, **chosen):
        return started(config(Robot, env_kwargs={"train_cfg": train_cfg}, **{"ppo": {}} | chosen))

    return start


def test_keys_that_no_trainer_has_yet_are_listed_and_those_without_effect_are_not(robot):
    future = {"lookahead": {"steps": 3, "mode": None}, "use_magic": False}
    switched_off = {"rnd_cfg": {"weight": 0, "num_outputs": 4}, "symmetry_cfg": {"mirror_loss_coeff": 1.0}}
    train_cfg = {
        "experiment_name": "walk",
        "wandb_project": "robots",
        "num_steps_per_env": 4,
        "warm_start": 0.5,
        "actor": {"hidden_dims": [4], "obs_normalization": True, "rnn_type": None, "rnn_num_layers": 2},
        "critic": {"hidden_dims": [4], "obs_normalization": False},
        "algorithm": ALGORITHM | future | switched_off | {"optimizer": "sgd"},
    }
    lacking = {"warm_start", "algorithm.lookahead.steps", "algorithm.optimizer", "critic.obs_normalization"}
    assert robot(train_cfg)[1] == lacking


def test_a_value_that_corral_lacks_is_listed_under_the_trainers_key(robot):
    settings, listed = robot({"actor": {"activation": "selu", "hidden_dims": [4]}, "algorithm": ALGORITHM})
    assert (listed, settings.ppo.hidden) == ({"actor.activation"}, (4,))


class LeggedGym:
    seed, runner_class_name = 1, "OnPolicyRunner"

    class policy:
        actor_hidden_dims, history_encoder = (6,), "tcn"

    class algorithm:
        clip_param, lam = 0.1, 0.8

    class runner:
        num_steps_per_env, save_interval, algorithm_class_name = 12, 50, "PPO"

    @staticmethod
    def init_member_classes(config):
        """legged_gym's base class has such a function."""


@dataclasses.dataclass
class Runner:
    num_steps_per_env: int = 12
    policy: object = dataclasses.field(default_factory=LeggedGym.policy)
    algorithm: object = dataclasses.field(default_factory=LeggedGym.algorithm)


@pytest.mark.parametrize("train_cfg", [LeggedGym, Runner])
def test_nested_classes_and_dataclasses_are_read_like_dicts(train_cfg, robot):
    settings, listed = robot(train_cfg)
    assert (settings.ppo.fragment_steps, settings.ppo.gae_lambda, settings.ppo.hidden) == (12, 0.8, (6,))
    assert listed == {"policy.history_encoder"}


def test_a_tasks_memory_gives_way_to_the_users_choices(robot):
    actor = {"hidden_dims": [4], "rnn_type": "GRU", "rnn_hidden_dim": 4, "rnn_num_layers": 2}
    train_cfg = {"num_steps_per_env": 8, "actor": actor, "algorithm": ALGORITHM}
    settings, listed = robot(train_cfg)
    assert (settings.memory, settings.memory_layers, settings.ppo.sequence_steps, listed) == (
        "gru",
        2,
        8,
        set(),
    )
    assert robot(train_cfg, ppo={"fragment_steps": 12})[0].ppo.sequence_steps == 12
    assert robot(train_cfg, memory="none")[0].memory_layers == 1


def test_a_tasks_cnn_is_taken_unless_the_user_chooses_another_or_none(robot):
    cnn = {"output_channels": [4, 6], "kernel_size": 3, "stride": [2, 1], "padding": "zeros", "norm": "batch"}
    actor = {"hidden_dims": [4], "class_name": "mjlab.rl:SpatialSoftmaxCNNModel", "cnn_cfg": {"camera": cnn}}
    groups = {"actor": ["policy", "camera"], "critic": ["critic", "camera"]}
    train_cfg = {"num_steps_per_env": 4, "actor": actor, "algorithm": ALGORITHM, "obs_groups": groups}
    settings, listed = robot(train_cfg)
    assert (settings.encoder, settings.channels) == ("spatial-softmax", (4, 6))
    assert (settings.kernel_sizes, settings.strides) == ((3, 3), (2, 1))
    assert (settings.ppo.critic_ignores, listed) == (("policy",), {"actor.cnn_cfg.camera.norm"})
    assert robot(train_cfg, channels=[2])[0].kernel_sizes == ()
    assert robot(train_cfg, read_as={"camera": "ignored"})[0].encoder == "flat"


def test_another_algorithm_says_that_the_settings_for_ppo_are_left(config):
    chosen = {"env_kwargs": {"train_cfg": {"algorithm": ALGORITHM}}, "algo": "sac", "ppo": {}}
    with corral.Training(config(Robot, **chosen, sac={"hidden": (4,)})) as training:
        assert "for PPO, so they are not taken" in training.run.assumed["defaults"]


def test_references_are_resolved_and_what_is_left_open_suits_many_rows(config, new_isaac_gym):
    need_module("yaml")
    settings, listed = started(config("isaacgym/Trifinger", num_envs=64, ppo={}))
    assert (settings.ppo.fragment_steps, settings.ppo.minibatches, settings.ppo.epochs) == (8, 8, 4)
    assert listed == {"config.mini_epochs", "config.bounds_loss_coef", "config.normalize_advantage"}


def test_an_isaac_lab_task_for_amp_is_refused(config, new_process):
    with pytest.raises(corral.ConfigError, match="skrl configuration trains it with AMP"):
        started(config("isaaclab/Isaac-Dance"))


@pytest.mark.parametrize("fix", [{"task_defaults": False}, {"algo": Styled, "ppo": {}}])
def test_a_task_whose_algorithm_corral_lacks_is_refused_with_fixes_that_work(fix, config, new_isaac_gym):
    need_module("yaml")
    with pytest.raises(corral.ConfigError, match=r"amp_continuous.*`rewards`.*--no-task-defaults"):
        started(config("isaacgym/HumanoidAMP"))
    new_isaac_gym()
    started(config("isaacgym/HumanoidAMP", **fix))
