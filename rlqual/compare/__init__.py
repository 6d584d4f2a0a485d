"""What differs between runs, from their launch logs."""
