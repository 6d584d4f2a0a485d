"""The fault catalogue: real runs with one silent mistake, and healthy runs that look suspicious."""
