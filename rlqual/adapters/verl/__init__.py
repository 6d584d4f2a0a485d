"""verl, live. The Ray actor that runs its training loop steers the phase; the training workers hold the capture."""
