params:
  seed: ${...seed}
  network:
    space: {continuous: {sigma_init: {val: -1}}}
    mlp: {units: [12, 6], activation: elu}
  config:
    horizon_length: 4
    minibatch_size: 1024
    mini_epochs: 3
    learning_rate: 2e-4
    lr_schedule: adaptive
    kl_threshold: 0.016
    gamma: 0.97
    tau: 0.9
    e_clip: 0.1
    critic_coef: 4
    entropy_coef: 1e-3
    grad_norm: 1.5
    normalize_input: False
