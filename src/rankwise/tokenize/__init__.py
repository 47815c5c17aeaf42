"""Turning documents into a token folder. Read `pipeline.py` first."""
