"""A source, the way by which its events travel, and a Frazil that is set up to take them."""
