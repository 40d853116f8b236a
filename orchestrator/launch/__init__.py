"""Sends a run to Ray Jobs, SLURM or Kubernetes, and follows it from any machine through the store."""
