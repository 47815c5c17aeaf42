"""A reader for each kind of file that holds records. `data/records.py` chooses among them."""
