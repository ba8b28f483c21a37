"""Offline work on examples, without Beam: decoding, fast kernels, filters and label rules."""
