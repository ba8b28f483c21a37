"""The shard format and the training-time reader."""
