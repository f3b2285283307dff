"""Warehouses that an earlier Frazil wrote go on under this one."""
