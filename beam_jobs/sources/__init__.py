"""One module per raw format. A recipe's `source` names the module, which offers its class as `SOURCE`."""
