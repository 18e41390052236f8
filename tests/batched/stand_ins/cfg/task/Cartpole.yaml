# The stand-in for IsaacGymEnvs keeps its configuration beside itself, as the real package does.
env:
  numEnvs: ${resolve_default:512,${...num_envs}}
