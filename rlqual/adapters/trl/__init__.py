"""Observes an unmodified TRL GRPOTrainer from inside its process."""
