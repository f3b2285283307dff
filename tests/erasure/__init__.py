"""After masking, and after erasure, no file and no log holds the value."""
