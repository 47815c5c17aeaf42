"""Noticing the text that a tokenizer drops or changes. Start with `check.py`."""
