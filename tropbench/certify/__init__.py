"""Lower bounds on the distance: radii within which a prediction provably cannot change."""

from tropbench.certify.run import Certificates, certify

__all__ = ["Certificates", "certify"]
