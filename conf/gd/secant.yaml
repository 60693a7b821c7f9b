# Moves pixels by the effect that it measures for each. It uses no gradient.
name: secant
