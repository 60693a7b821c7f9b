"""One module per subcommand: its `Settings`, and `run(settings, context)`, which returns an `Outcome`."""
