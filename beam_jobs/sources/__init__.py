"""The only code that knows a raw format. A recipe's `source` names a file here that sets `SOURCE` to its class."""
