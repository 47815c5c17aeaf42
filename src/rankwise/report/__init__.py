"""Showing runs to people: as text in a terminal, and as an HTML page."""
