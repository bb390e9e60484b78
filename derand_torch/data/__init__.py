"""Reading tables, encoding their columns, and the named datasets."""
