from estimators.conftest import loans

__all__ = ["loans"]
