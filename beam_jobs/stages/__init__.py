"""The steps of the build pipeline, one to a module."""
