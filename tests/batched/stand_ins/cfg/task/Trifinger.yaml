env:
  numEnvs: ${resolve_default:1024,${...num_envs}}
