"""SAC teaches a robot arm to reach a target. Needs `pip install panda-gym`.

    python examples/sac_panda.py [STEPS]

The default is a quick taste. About 30000 steps solve the task.
"""

import sys

import corral

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1500
config = corral.Config(env="PandaReachDense-v3", algo="sac", steps=steps, sac={"warm_up_steps": 1000})
run = corral.train(config, on_progress=lambda run: print(f"step {run.step}: return {run.returns[0]:.2f}"))

result = corral.evaluate(run.folder, episodes=20)
print(f"Success rate {result.info['is_success']:.0%}. The run is in {run.folder}")
