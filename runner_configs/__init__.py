"""Beam settings for each runner, found by name."""
