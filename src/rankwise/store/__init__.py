"""The folders and files that rankwise stores. Their formats are released, and nothing here imports torch."""
