"""The memory, time and cost of a run, and the layout that fits it on the hardware. Nothing here imports torch."""
