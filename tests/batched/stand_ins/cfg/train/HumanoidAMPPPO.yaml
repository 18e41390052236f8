defaults:
  - CartpolePPO
  - _self_
params:
  algo:
    name: amp_continuous
