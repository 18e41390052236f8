# The minibatch is a reference to a reference, and the passes refer to what only a command line could give.
defaults:
  - CartpolePPO
  - _self_
params:
  config:
    horizon_length: 8
    num_actors: ${....task.env.numEnvs}
    minibatch_size: ${.num_actors}
    mini_epochs: ${....passes}
    bounds_loss_coef: 0.0001
    normalize_advantage: False
    save_frequency: 100
