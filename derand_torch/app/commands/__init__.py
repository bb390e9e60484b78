"""One module a command. Each has `add_arguments(parser)` and `run(arguments)`, and imports lazily."""
