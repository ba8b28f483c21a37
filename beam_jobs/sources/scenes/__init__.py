"""Images with a mask for each object."""
