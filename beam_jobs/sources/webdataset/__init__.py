"""WebDataset: files that share a base name make one example."""
