"""`rankwise site check`: a short job that tries what a site file promises.

start.py queues the job from the login node. leader.py is the job's batch step, and starts probe.py on each node.
"""
