"""The formulas, in float64 NumPy and closed form. No trainer shares this code."""
