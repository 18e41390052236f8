"""Corral's private cluster serves only the process that started it."""

import os
import subprocess
import sys

from on_cluster import on_cluster

import corral

ASK = "import sys, ray; print(len(ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=5)))"


@on_cluster
def test_the_private_cluster_wants_a_token_even_if_the_shell_turns_that_off(folder):
    os.environ["RAY_AUTH_MODE"] = "disabled"
    import ray

    (folder / "json.py").write_text("open('ran', 'w').close()")
    envs = corral.make_vec("CartPole-v1", 1, backend="ray")
    assert envs.reset(seed=0)[0].shape == (1, 4)
    command = [sys.executable, "-P", "-c", ASK, ray.get_runtime_context().gcs_address]
    without_token = subprocess.run(command, capture_output=True, text=True, timeout=120)
    envs.close()
    assert without_token.stdout == ""
    assert "token" in without_token.stderr.lower()
    assert not (folder / "ran").exists()
