"""Where two ways through the same updates part: one walk, for the resume gate, graddiff and the report."""
