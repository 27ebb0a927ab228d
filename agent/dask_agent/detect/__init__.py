"""What this task was given: CPUs, memory, GPUs and its place in a job."""
