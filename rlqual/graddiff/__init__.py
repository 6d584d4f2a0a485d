"""Finds where two arms part, which aggregation each has in effect, and whether seeds explain their gap."""
