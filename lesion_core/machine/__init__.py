"""What this machine has: folders to write in, cores, memory and GPUs."""
