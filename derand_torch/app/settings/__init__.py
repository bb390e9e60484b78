"""From a command line to a config, and from a config to the objects that it names."""
