# Table 2 of the tropical paper: plain and altered descent from the image itself.
command: attack
n: 200

hydra:
  sweeper:
    params:
      gd: plain,altered
      model: modified_lenet5,lenet5
      top: linear,tropical
