# A random search over squares within eps. It uses no gradient.
name: square
