"""The ordered chain: is the run alive, and does it survive a restart?"""
