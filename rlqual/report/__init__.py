"""A judgement for people and for CI: the terminal, report.html, junit.xml and summary.md."""
