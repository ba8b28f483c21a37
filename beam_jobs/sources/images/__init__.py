"""Photos, in folders and archives."""
