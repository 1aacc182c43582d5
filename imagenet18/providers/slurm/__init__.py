"""The slurm provider."""
