# The diagram is far from clean diagrams of the predicted class.
name: wasserstein
