"""Builds the stand-ins of Isaac Lab and mjlab with options that their configurations do not have."""


def task(family, groups=("critic", "policy"), agent=None, kind="ManagerBasedRLEnv", steps=3, **options):
    """A factory, whose `made` are the envs that it has built. `agent` are their task's defaults."""

    def make(num_envs):
        import isaaclab

        isaaclab.launches.append({})
        import mjlab

        config = mjlab.load_env_cfg("Mjlab-Managed")
        config.scene.num_envs, config.groups, config.seed = num_envs, list(groups), 0
        config.episode_length_s, config.compute_final_obs = (steps - 0.5) * 0.1, True
        if family == "mjlab":
            env = mjlab.ManagerBasedRlEnv(config, "cpu", **options)
        else:
            env = getattr(isaaclab, kind)(config, **options)
        env.task_defaults = agent
        make.made.append(env)
        return env

    make.made = []
    return make
