"""Source tables. Each decides what changes and knows the rows that must result; `bed.stream` makes the events."""
