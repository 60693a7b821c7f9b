# Bundled with the package.
name: mnist
