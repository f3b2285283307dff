"""Query engines read what Frazil writes."""
