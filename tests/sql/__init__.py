"""`frazil sql`, `frazil translate` and ORC files."""
