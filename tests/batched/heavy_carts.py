"""Gives Playground's cart a domain randomiser. Its own are all for robots, whose models it would download."""

import jax
from mujoco_playground import registry


def weigh_down(model, rng):
    masses = jax.vmap(lambda key: model.body_mass * jax.random.uniform(key, minval=1, maxval=9))(rng)
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": masses}), axes


registry.get_domain_randomizer = {"CartpoleBalance": weigh_down}.get
