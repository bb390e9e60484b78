"""Only the path that logged MLflow models import. The code is in `saving`."""
