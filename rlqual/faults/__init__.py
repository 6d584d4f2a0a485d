"""The fault catalogue: real runs with one part of the trainer replaced, and healthy runs that look suspicious."""
