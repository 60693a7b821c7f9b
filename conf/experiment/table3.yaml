# Table 3 of the tropical paper: the same from ten starts.
command: attack
n: 200
msp: 10

hydra:
  sweeper:
    params:
      gd: plain,altered
      model: modified_lenet5,lenet5
      top: linear,tropical
