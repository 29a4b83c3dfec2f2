"""What every request passes first: the port, keys, limits and the shape of errors."""
