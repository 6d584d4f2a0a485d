"""How a training loop writes evidence."""
