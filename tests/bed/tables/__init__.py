"""Frazil's tables as their files show them."""
