"""`rankwise site check`: a short job that tries what a site file promises.

start.py runs on the login node, and queues the job. leader.py is the job's batch step, and starts probe.py on each node.
"""
