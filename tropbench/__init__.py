"""Train, attack and inspect image classifiers with a tropical last layer."""

__version__ = "0.3.0.dev0"
