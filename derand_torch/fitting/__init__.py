"""The one path from rows to deterministic modules and their evidence. It knows nothing of Lightning."""
