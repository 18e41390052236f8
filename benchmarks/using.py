"""What users do around training, as contenders for `rounds.compare`. wide.py runs them."""

import itertools
import os
import subprocess
import sys
from typing import Any

import gymnasium
import numpy as np
from rounds import Tick
from training import LSTM_SIZE, ONE_LSTM

import corral

EPISODES = 10
FRAGMENT_STEPS = 128
REPLAY_STEPS = 51_200


def _trained(env: str, **settings: Any) -> Any:
    return corral.train(corral.Config(env=env, steps=1, ppo={"epochs": 1}, **settings)).folder


def _peer_model(env: str, memory: str = "none") -> Any:
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    if memory == "none":
        return PPO("MlpPolicy", env, device="cpu")
    from sb3_contrib import RecurrentPPO

    return RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=ONE_LSTM, device="cpu")


def acting(tick: Tick, env: str, rows: int, memory: str, is_peer: bool = False) -> None:
    """Counts calls of a trained policy."""
    space = gymnasium.make(env).observation_space
    observation = np.zeros(space.shape if rows == 1 else (rows, *space.shape), space.dtype)
    sizes = {} if memory == "none" else {"memory": memory, "memory_size": LSTM_SIZE}
    policy = _peer_model(env, memory).predict if is_peer else corral.load(_trained(env, **sizes))
    while True:
        for _ in range(20):
            policy(observation, deterministic=True)
        tick(20)


def evaluating(tick: Tick, env: str, members: int = 1) -> None:
    """Counts episodes, with all that a call does: opening the folder, and starting the envs."""
    folder = _trained(env, population=members)
    while True:
        corral.evaluate(folder, EPISODES, member="all" if members > 1 else None)
        tick(EPISODES * members)


def peer_evaluating(tick: Tick, env: str) -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    name = f"model{os.getpid()}"  # Its copies share a folder.
    _peer_model(env).save(name)
    while True:
        evaluate_policy(PPO.load(name, device="cpu"), make_vec_env(env, EPISODES), EPISODES)
        tick(EPISODES)


def _sampled_policy(env: str) -> Any:
    import torch
    from torch import nn

    single = gymnasium.make(env)
    inputs, outputs = single.observation_space.shape[0], single.action_space.shape[0]
    layers = [nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)]
    network = nn.Sequential(*layers)

    def policy(observation: Any, state: Any) -> Any:
        choice = torch.distributions.Normal(network(observation), 0.5, validate_args=False)
        action = choice.sample()
        return action, {"log_probability": choice.log_prob(action).sum(-1)}, state

    return policy


def sampling(tick: Tick, env: str, count: int) -> None:
    with corral.Sampler(env, _sampled_policy(env), num_envs=count, fragment_steps=FRAGMENT_STEPS) as sampler:
        while True:
            sampler.update_policy()
            sampler.fragment()
            tick(count * FRAGMENT_STEPS)


def sampling_in_a_loop(tick: Tick, env: str, count: int) -> None:
    """As a script of CleanRL's does, over Gymnasium's sync env."""
    import torch

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    policy, envs = _sampled_policy(env), gymnasium.make_vec(env, count, "sync")
    observation, _ = envs.reset()
    while True:
        steps = []
        for _ in range(FRAGMENT_STEPS):
            action, extras, _ = policy(torch.as_tensor(observation, dtype=torch.float32), None)
            observation, *outcome = envs.step(action.numpy())
            steps.append((observation, action, extras, outcome))
        tick(count * FRAGMENT_STEPS)


STARTS = {
    "Corral": "import corral; corral.train(corral.Config(env='CartPole-v1', steps=2048))",
    "Stable-Baselines3": """
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
PPO("MlpPolicy", make_vec_env("CartPole-v1", 16), n_steps=128, device="cpu").learn(2048).save("model")
""",
}
"""Scripts that make one update of PPO, and save."""

RESUMES = {
    "Corral": f"""
import corral
if {{number}} == 0:
    sac = dict(warm_up_steps={REPLAY_STEPS}, hidden=(64, 64), batch=64)
    corral.train(corral.Config(env="Pendulum-v1", algo="sac", sac=sac, num_envs=16, steps={REPLAY_STEPS}, out="run"))
else:
    corral.resume("run", steps={REPLAY_STEPS} + 32 * {{number}})
""",
    "Stable-Baselines3": f"""
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
envs = make_vec_env("Pendulum-v1", 16)
if {{number}} == 0:
    sizes = dict(buffer_size={2 * REPLAY_STEPS}, batch_size=64, policy_kwargs=dict(net_arch=[64, 64]))
    model = SAC("MlpPolicy", envs, learning_starts={REPLAY_STEPS}, gradient_steps=8, device="cpu", **sizes)
    model.learn({REPLAY_STEPS})
else:
    model = SAC.load("model", envs, device="cpu")
    model.load_replay_buffer("replay")
    model.learn(32, reset_num_timesteps=False)
model.save("model")
model.save_replay_buffer("replay")
""",
}
"""Scripts that first fill SAC's replay. After that, each resumes the run for 32 steps, and saves it."""


def running(tick: Tick, script: str) -> None:
    """Counts runs of a script, each in a new Python."""
    for number in itertools.count():
        subprocess.run([sys.executable, "-c", script.format(number=number)], check=True)
        tick(1)
