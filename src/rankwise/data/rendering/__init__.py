"""Writing a chat with a chat template, and finding the tokens that are trained. Start with `masks.py`."""
