"""The probe: the code that runs inside the Python processes of a watched job.

The watcher copies this package to a folder on PYTHONPATH. The job may use any Python from 3.8 on, without rankwise.
So the probe imports only the standard library, never imports torch itself, and lets none of its own exceptions reach
the job. It does nothing until the job imports torch.

startup.py installs hooks.py, which starts the thread in reporter.py. That thread posts the state of the process in a
file, and the watcher reads the file.
"""
