# Tropical against linear tops under the strongest attack, over three trainings.
command: attack
n: 200

hydra:
  sweeper:
    params:
      model: lenet5,modified_lenet5
      seed: 0,1,2
      top: linear,tropical
