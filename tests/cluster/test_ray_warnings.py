"""What an actor on a Ray node finds in its envs reaches the user."""

import warnings

from on_cluster import cluster, on_cluster

import corral


@on_cluster
def test_a_fault_of_two_remote_actors_is_one_warning(folder):
    config = corral.Config(
        env="faulty_envs:Misfit", backend="ray", workers=2, num_envs=2, steps=768, out=folder / "run"
    )
    with cluster({"num_cpus": 2}), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        corral.train(config)
    assert [one.category for one in caught if "['part']" in str(one.message)] == [corral.CorralWarning]
