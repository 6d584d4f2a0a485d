"""Small training scripts for `rlqual check`. Each starts as `python FILE ID [--healthy]`, and writes where it runs."""
