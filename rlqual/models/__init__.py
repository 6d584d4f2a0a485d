"""Loading language models, looped architectures, and their plain forward pass."""
