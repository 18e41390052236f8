defaults:
  - Cartpole
  - _self_
  - /schema
  - env: variant
