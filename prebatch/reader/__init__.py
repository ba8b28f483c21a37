"""From stored batches to the batches of a training loop."""
