"""Files of binary records."""
