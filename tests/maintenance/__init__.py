"""Maintenance, history, and the commands that check and repair a table."""
