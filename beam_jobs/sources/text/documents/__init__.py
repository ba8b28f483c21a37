"""Documents and conversations, as packed rows of tokens."""
