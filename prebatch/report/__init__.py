"""Shows a dataset to a person: as text, or as one page with no scripts and no requests."""
