"""How the modules depend on each other, beyond the layers that `make lint` checks."""

import graphlib
import subprocess
import sys

from needs import need_module


def test_no_modules_import_each_other_even_inside_functions_or_for_types():
    need_module("grimp")
    import grimp

    graph = grimp.build_graph("corral", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 100


def test_training_and_acting_with_an_mlp_or_a_memory_need_no_torch(tmp_path):
    need_module("corral.fused._baseline")
    script = """
import sys, corral
for memory in ("none", "lstm"):
    run = corral.train(corral.Config(env="Pendulum-v1", steps=1, memory=memory, backend="inline"))
    corral.load(run.folder)([0, 1, 0], deterministic=False)
student = {"algo": "imitate", "teacher": run.folder, "memory": "gru"}
corral.train(corral.Config(env="Pendulum-v1", steps=1, backend="inline", **student))
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "False\n"
