"""The trainer. Read `loop.py` first, and then `step.py`.

The process that the user starts checks the request (`validation.py`), sets up the run folder (`prepare.py`) and starts
the ranks (`supervise.py`, `launch.py`). It imports torch only to count GPUs. Each rank (`rank.py`) then runs the loop.
"""
