# @package hydra.launcher
# The launcher's own limit of an hour would cut a long training short.
timeout_min: 10080
