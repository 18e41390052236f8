"""Corral and its peers in training, as contenders for `rounds.compare`. wide.py runs them.

Corral runs `corral.train` whole, with normalisation, logging and supervision. The peers run without those.
"""

import contextlib
import importlib
from typing import Any

from rounds import Contender, Results, Tick, print_table
from stepping import make

import corral
from corral.devices.machine import usable_cores
from corral.host.simulators.atari import preprocess

ROUND_STEPS = 32
"""With replay, everyone takes this many steps and then their updates, which is Corral's default and helps SBX too."""
WARM_UP_STEPS = 256
LSTM_SIZE = 64
ONE_LSTM = {"lstm_hidden_size": LSTM_SIZE, "shared_lstm": True, "enable_critic_lstm": False}
"""For RecurrentPPO's actor and critic, as Corral has. That is quicker than its default of two."""
ONE_JAX_THREAD = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"}
"""JAX has no thread count to set, only a switch for its matrix products."""

STANDARD_SHAPE = {"envs": 16, "fragment_steps": 128, "epochs": 10, "minibatch": 64}
LARGE_SHAPE = {"envs": 64, "fragment_steps": 64, "epochs": 2, "minibatch": 1024}
"""What Sample Factory uses for MuJoCo."""
SHORT_SHAPE = STANDARD_SHAPE | {"epochs": 4, "minibatch": 256}

WORKLOADS: dict[str, dict[str, Any]] = {
    "ppo": {"env": "HalfCheetah-v5", "algo": "ppo", "shape": STANDARD_SHAPE},
    "ppo-large": {"env": "HalfCheetah-v5", "algo": "ppo", "shape": LARGE_SHAPE},
    "a3c": {"env": "HalfCheetah-v5", "algo": "a3c", "shape": {"envs": 16, "fragment_steps": 5}},
    "sac-64": {"env": "Pendulum-v1", "algo": "sac", "width": 64},
    "sac-256": {"env": "HalfCheetah-v5", "algo": "sac", "width": 256},
    "td3-64": {"env": "Pendulum-v1", "algo": "td3", "width": 64},
    "td3-256": {"env": "HalfCheetah-v5", "algo": "td3", "width": 256},
    "dqn": {"env": "CartPole-v1", "algo": "dqn", "width": 128},
    "masks": {"env": "Taxi-v4", "algo": "ppo", "shape": STANDARD_SHAPE, "action_mask": True},
    "lstm": {"env": "CartPole-v1", "algo": "ppo", "shape": SHORT_SHAPE, "memory": "lstm"},
    "grid": {"env": "MinAtar/Breakout-v1", "algo": "ppo", "shape": SHORT_SHAPE},
    "pong": {"env": "ALE/Pong-v5", "algo": "ppo", "shape": SHORT_SHAPE},
}
"""Spelt out, so that a workload stays the same when a default changes. With replay, a batch is `width` samples."""
_DQN = {"batch": 64, "updates_per_step": 0.5, "exploration_fraction": 1e-9}
"""Corral's targets are also double and span three steps, which costs more than Stable-Baselines3's plain ones."""


def corral_config(
    env: str,
    algo: str,
    width: int = 64,
    shape: dict[str, int] | None = None,
    subclass: str | None = None,
    **settings: Any,
) -> corral.Config:
    own: dict[str, Any] = {}
    if shape:
        own = {name: size for name, size in shape.items() if name != "envs"} | {"hidden": (width, width)}
        settings = {"num_envs": shape["envs"]} | settings
    if algo in ("sac", "td3", "dqn"):
        own = {"hidden": (width, width), "batch": width, "warm_up_steps": WARM_UP_STEPS}
        own |= _DQN if algo == "dqn" else {}
        settings = {"log_steps": 512 if algo == "dqn" else 256} | settings
    if "actor" in settings:
        del own["hidden"]
    if settings.get("memory") == "lstm":
        settings = {"memory_size": LSTM_SIZE} | settings
    settings = {"algo_settings" if subclass else algo: own, "steps": 10**9} | settings
    return corral.Config(env=env, algo=subclass or algo, **settings)


def corral_training(tick: Tick, **workload: Any) -> None:
    config = corral_config(**workload)
    last_step = 0

    def on_progress(run: Any) -> None:
        nonlocal last_step
        if run.step >= 2 * WARM_UP_STEPS:
            tick((run.step - last_step) * config.population)
        last_step = run.step

    corral.train(config, on_progress)


def corral_imitation(tick: Tick, env: str) -> None:
    teacher = corral.train(corral.Config(env=env, steps=2048)).folder
    corral_training(tick, env=env, algo="imitate", teacher=teacher)


def _ticking_callback(tick: Tick, agents: int = 1) -> Any:
    from stable_baselines3.common.callbacks import BaseCallback

    class Ticks(BaseCallback):
        last_step = 0

        def _on_rollout_start(self) -> None:
            if self.model.num_timesteps > 2 * WARM_UP_STEPS:
                tick((self.model.num_timesteps - self.last_step) / agents)
            self.last_step = self.model.num_timesteps

        def _on_step(self) -> bool:
            return True

    return Ticks()


def peer_training(
    tick: Tick,
    env: str,
    algo: str,
    library: str,
    threads: int,
    processes: bool,
    width: int = 64,
    shape: dict[str, int] | None = None,
    device: str = "cpu",
    action_mask: bool = False,
    memory: str | None = None,
    layer_norm: bool = False,
) -> None:
    """For Stable-Baselines3, and for sb3-contrib and SBX, which have its interface."""
    import own_code
    import torch
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    def make_env() -> Any:
        if env.startswith("ALE/"):
            return preprocess(make(env, frameskip=1))
        return own_code.MaskFromInfo(make(env)) if action_mask else make(env)

    torch.set_num_threads(threads)
    factories = [make_env] * (shape["envs"] if shape else 1)
    envs = SubprocVecEnv(factories, "fork") if processes else DummyVecEnv(factories)
    name, policy, network = {"a3c": "A2C"}.get(algo, algo.upper()), "MlpPolicy", {"net_arch": [width, width]}
    if shape:
        names = {"fragment_steps": "n_steps", "epochs": "n_epochs", "minibatch": "batch_size"}
        settings = {names[key]: size for key, size in shape.items() if key != "envs"}
    else:
        settings = {"train_freq": ROUND_STEPS, "gradient_steps": ROUND_STEPS, "batch_size": width}
        settings["learning_starts"] = WARM_UP_STEPS
    if algo == "dqn":
        settings["gradient_steps"] = round(ROUND_STEPS * _DQN["updates_per_step"])
        settings |= {"batch_size": _DQN["batch"], "exploration_fraction": _DQN["exploration_fraction"]}
    if action_mask:
        name = "MaskablePPO"
    if memory:
        name, policy = "RecurrentPPO", "MlpLstmPolicy"
        network |= ONE_LSTM
    if layer_norm:
        network["activation_fn"] = own_code.normalised_activation
    if env.startswith("MinAtar/"):
        network["features_extractor_class"] = own_code.GridCNN
    if env.startswith("ALE/"):
        policy = "CnnPolicy"
        network["features_extractor_kwargs"] = {"features_dim": 256}
    trainer = getattr(importlib.import_module(library), name)
    model = trainer(policy, envs, policy_kwargs=network, device=device, **settings)
    model.learn(10**8, callback=_ticking_callback(tick))


def peer(library: str, workload: dict[str, Any], members: int = 1) -> list[Contender]:
    """Its settings that may be the quickest. It trains many members best with one process on each core."""
    cores = usable_cores()
    if members > 1:
        choices = [(1, False)]
    elif workload["env"].startswith("ALE/"):  # Large convolutions are never quicker on fewer threads.
        choices = [(cores, False), (cores, True)]
    else:  # On two cores, envs in processes of their own are three times slower than those in a loop.
        choices = [(1, False), (cores, False)] + [(1, True)] * ("shape" in workload and cores > 2)
    return [
        Contender(
            peer_training,
            {**workload, "library": library, "threads": threads, "processes": processes},
            copies=min(members, cores),
            variables=ONE_JAX_THREAD if threads == 1 else {},
        )
        for threads, processes in dict.fromkeys(choices)
    ]


def supersuit_training(tick: Tick, env: str, processes: int) -> None:
    """Stable-Baselines3 with one policy for all agents. A step is one of a whole game."""
    import supersuit
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    games, steps, epochs, minibatch = SHORT_SHAPE.values()
    single = supersuit.pettingzoo_env_to_vec_env_v1(make(env))
    envs = supersuit.concat_vec_envs_v1(single, games, num_cpus=processes, base_class="stable_baselines3")
    model = PPO("MlpPolicy", envs, n_steps=steps, n_epochs=epochs, batch_size=minibatch, device="cpu")
    with contextlib.closing(envs):  # Python would otherwise wait for SuperSuit's processes for ever.
        model.learn(10**8, callback=_ticking_callback(tick, agents=single.num_envs))


def rejax_training(tick: Tick, shape: dict[str, int], members: int = 1) -> None:
    """PPO on gymnax's CartPole, with the env, all members and several updates in one program."""
    import gymnax
    import jax
    import rejax

    class OneFlag(type(gymnax.make("CartPole-v1")[0])):
        """rejax 0.1.3 expects one flag for an episode's end."""

        def step(self, *arguments: Any) -> Any:
            observation, state, reward, terminated, truncated, info = super().step(*arguments)
            return observation, state, reward, terminated | truncated, info

    updates, samples = 4, shape["envs"] * shape["fragment_steps"]
    ppo = rejax.PPO.create(
        env=OneFlag(),
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=shape["envs"],
        num_steps=shape["fragment_steps"],
        num_epochs=shape["epochs"],
        num_minibatches=samples // shape["minibatch"],
    )

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, own: ppo.train_iteration(own), state)

    for_all = jax.vmap if members > 1 else lambda function: function
    keys = jax.random.split(jax.random.PRNGKey(0), members)
    state = jax.jit(for_all(ppo.init_state))(keys if members > 1 else keys[0])
    train_all = jax.jit(for_all(train))
    state = train_all(state)  # The first call may change dtypes, and the second then compiles again.
    while True:
        state = jax.block_until_ready(train_all(state))
        tick(updates * samples * members)


def print_ratios(title: str, results: Results, ours: str) -> None:
    rows = [[one, f"{results.rate(one):,.0f}", f"{results.ratio(ours, one):.2f}x"] for one in results.rates]
    print_table([title, "Steps/s", f"Ratio of {ours}"], rows)
