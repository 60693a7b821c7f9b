# Table 5 of the tropical paper.
name: modified_lenet5
