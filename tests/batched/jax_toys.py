"""Envs of pure JAX functions, whose right answers can be counted by hand."""

import gymnasium
import jax
import jax.numpy as jnp


class Counter:
    """It observes its steps and a random label, earns its action, and falls at the action 1."""

    action_space = gymnasium.spaces.Discrete(2)
    max_episode_steps = 3

    def reset(self, key):
        state = jnp.array([0, jax.random.uniform(key)])
        return state, state

    def step(self, key, state, action):
        state = state.at[0].add(1)
        info = {"is_exact": jnp.array(jax.config.jax_default_matmul_precision == "highest")}
        return state, state, action * 1.0, action == 1, False, info


class FiveValues(Counter):
    """As Craftax does, it has one flag, which is also set at its time limit."""

    def step(self, key, state, action):
        observation, state, reward, fell, _, info = super().step(key, state, action)
        return observation, state, reward, fell | (state[0] >= self.max_episode_steps), info


def counter_as_on_a_gpu():
    """Its arrays cross to torch by DLPack, although they are on the CPU."""
    from corral_host.host.simulators import jax_envs

    jax_envs._ToNumpy = lambda: jax_envs._ToTorch(jax)
    return Counter()


def counting_compilations(simulator):
    """Gives a simulator a method that names the functions that JAX has compiled since its start."""
    names = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    jax.jit(note_is_called)()
    simulator.compiled = lambda: " ".join(names)
    return simulator


def note_is_called():
    return 0


def brax_with_its_wrappers():
    from brax import envs

    return envs.create("fast")


def bare_brax():
    from brax import envs

    return envs.get_environment("inverted_pendulum", backend="spring")


def snake():
    import jumanji

    return jumanji.make("Snake-v1", num_rows=6, num_cols=6, time_limit=50)


def craftax():
    from craftax.craftax_env import make_craftax_env_from_name

    return make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
