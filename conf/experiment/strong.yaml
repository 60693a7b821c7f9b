# The stronger attacks on the networks of Tables 2 and 3.
command: attack
n: 200

hydra:
  sweeper:
    params:
      gd: ddn,facet
      model: modified_lenet5,lenet5
      top: linear,tropical
