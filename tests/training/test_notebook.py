"""All that the commands do, from a real Jupyter kernel, with classes that its cells define."""

import html

import pytest
from needs import need_module

CLASSES = """
import gymnasium, numpy as np, corral

class Reach(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    wage = 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), self.wage, True, False, {}

class Push(Reach):
    wage = 5.0

def config(env, out, **more):
    sizes = {"steps": 32, "num_envs": 2, "log_steps": 1, "threads": 1, "ppo": {"fragment_steps": 4}}
    return corral.Config(env=env, out=out, **{"backend": "inline", **sizes, **more})
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code in the kernel, and returns the kind and the contents of each output."""
    need_module("ipykernel")
    from jupyter_client import KernelManager

    folder = tmp_path_factory.mktemp("notebook")
    kernel = KernelManager(transport="ipc", ip=str(folder / "kernel"))
    kernel.start_kernel(cwd=folder, extra_arguments=["--HistoryManager.enabled=False"])
    client = kernel.client()
    client.start_channels()

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=240)["content"]
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", ()))
        return [
            (one["msg_type"], one["content"]) for one in messages if one["content"].keys() & {"data", "text"}
        ]

    try:
        client.wait_for_ready(timeout=240)
        run(CLASSES)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_training_shows_one_output_that_is_kept_up_to_date(cell):
    (first_kind, first), *_, (last_kind, last) = cell(
        "corral.train(config(Reach, '<i>', backend='process', workers=1));"
    )
    assert (first_kind, last_kind) == ("display_data", "update_display_data")
    assert first["transient"] == last["transient"]
    assert "0% 0 / 32 steps" in first["data"]["text/plain"]
    for words in ("100% 32 steps", "recent return: 1", "Done in", "<svg", "&lt;i&gt;"):
        assert words in last["data"]["text/html"]

    cell(CLASSES)
    outputs = cell("corral.train(config(Reach, '<i>'));")
    assert any("is finished already" in content.get("text", "") for _, content in outputs)


def test_a_study_of_its_classes_is_scored_and_reported_inline(cell):
    cell("""
for env in (Reach, Push):
    for seed in (0, 1):
        corral.train(config(env, f"study/{env.__name__}-{seed}", seed=seed))
""")
    ((_, shown),) = cell("corral.report('study')")
    assert shown["data"]["text/html"].startswith("<iframe sandbox")
    assert "<td>Push</td><td>5 [5, 5]</td>" in html.unescape(shown["data"]["text/html"])

    ((_, scored),) = cell("corral.evaluate('study', 2, env={'Reach': Reach, 'Push': Push})")
    assert "Push   5 [5, 5]" in scored["data"]["text/plain"]
    cell("assert [one.mean_return for one in corral.evaluate('study/Push-0', env=Push, member='all')] == [5]")


def test_the_other_commands_take_its_classes(cell):
    cell("""
class Broken(Reach):
    def step(self, action):
        raise RuntimeError("it broke")

assert "ppo.clip = 0.2" in repr(corral.dry_run(config(Push, None)))
assert corral.tune(config(Push, None, workers=1), 0.01).num_envs == 2
checked = corral.doctor(Broken)
assert not checked["healthy"] and "it broke" in repr(checked)
try:
    corral.train(config(Broken, "broken", backend="process", workers=1, max_restarts=0))
except corral.SimulatorError:
    pass
assert "it broke" in corral.replay("broken/incidents/0001.json", env=Broken).summary
assert corral.replay("broken/incidents/0001.json", env=Reach, backend="inline") is None
""")


def test_its_own_algorithm_is_exported_and_recorded(cell):
    need_module("minari")
    cell("""
import torch

class Mine(corral.PPO):
    pass

own = config(Push, "own", algo=Mine, ppo={}, algo_settings={"fragment_steps": 16})
corral.train(own)
module = torch.jit.load(corral.export("own", "own.pt", algo=Mine))
assert int(module(torch.zeros(1, 1))[0]) == corral.load("own", algo=Mine)(np.zeros(1, np.float32))
assert corral.record("own", "played-v0", 3, env=Push, algo=Mine).mean_return == 5
assert corral.train(own).step == 32
""")
