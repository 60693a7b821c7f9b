# Table 1 and Figure 3: the number of pieces of a random bisector.
command: bisector
dims: [3, 4, 5, 6, 7, 8, 9, 10, 11]
trials: 1000
