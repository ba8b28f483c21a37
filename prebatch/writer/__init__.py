"""Rows in, a published dataset out. Nothing here knows of Beam or of recipes."""
