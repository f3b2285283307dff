"""Fan-out, routing, filters, computed columns, masks and history tables."""
