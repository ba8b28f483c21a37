"""Recipes: their keys, their files, and the built-in ones."""
