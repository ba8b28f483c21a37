"""What is on disk: the manifest, indexes, column types, codecs and the training order."""
