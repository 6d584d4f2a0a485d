"""Gates: pure functions of saved evidence."""
