"""The shape of the source code."""
