"""Rows between decoding and writing: pieces on disk, their ledgers, and the pointers that stand for them."""
