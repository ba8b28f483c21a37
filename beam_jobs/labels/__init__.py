"""Every rule that decides a row's label, with predictions and teachers."""
