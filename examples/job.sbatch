#!/bin/bash
# Turns three nodes into a Dask cluster for one script. From this folder: sbatch job.sbatch
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

srun dask-agent run -- python word_count.py
