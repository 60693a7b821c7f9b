# Table 4 of the tropical paper.
name: lenet5
