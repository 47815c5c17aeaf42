"""Finding the cause of a failure in a job's logs. Read `diagnose.py` first."""
