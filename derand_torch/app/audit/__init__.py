"""An audit of a file: its certificate, its periods and the subgroups to search."""
