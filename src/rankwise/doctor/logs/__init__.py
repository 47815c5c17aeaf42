"""Finding the cause of a failure in a job's logs.

diagnose.py runs these steps:

1. read.py turns bytes into text, and shorten.py drops most of the middle of a long log.
2. parse.py makes a `LogLine` of each line, with its rank, its time and its kind (patterns.py).
3. tracebacks.py corrects the kinds of the lines that belong to a Python traceback (exceptions.py), and
   setbacks.py sets aside the errors that a job can survive.
4. restarts.py and reruns.py keep only the job's last attempt, as a `LogAttempt` (attempt.py).
5. rules/ tries its rules on that attempt, in order. The first finding becomes the verdict.
"""
