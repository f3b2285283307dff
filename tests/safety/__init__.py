"""With default settings Frazil destroys nothing of others, leaks nothing, and reports its failures."""
