"""Parsers for container formats. They know bytes, not datasets."""
