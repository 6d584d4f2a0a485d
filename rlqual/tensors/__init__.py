"""A model's tensors as one rank holds them, and checksums that are the same for any sharding."""
