defaults:
  - CartpolePPO
  - _self_
params:
  network:
    inputs: {seen_pose: {}}
  config:
    gamma: 0.998
    central_value_config:
      network:
        inputs: {true_pose: {}}
        mlp: {units: [20]}
