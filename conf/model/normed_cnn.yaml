# Three convolutions with batch normalisation: made for objective=interval.
name: normed_cnn
