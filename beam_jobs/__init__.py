"""The command line, recipes, sources and Beam stages that build a dataset."""
