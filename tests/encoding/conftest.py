from tables.conftest import fit, loans, make_loans

__all__ = ["fit", "loans", "make_loans"]
