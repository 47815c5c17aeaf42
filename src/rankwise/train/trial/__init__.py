"""Trying out a run that is not stock, before it starts: its mistakes show early, and `plan` learns its size."""
