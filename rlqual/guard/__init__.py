"""What runs beside a job to learn what it reads, keep the user's files and show where it hangs.

It is loaded as a script's Python starts, so it imports the standard library alone.
"""
