"""A file becomes typed columns, and a table becomes a file."""
