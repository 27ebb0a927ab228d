#!/bin/bash
# Not run. First: apptainer build dask-agent.sif docker-daemon://dask-agent:latest
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --time=60

# No --cleanenv: the agent reads Slurm's variables.
srun apptainer run --nv dask-agent.sif worker --scheduler-file "$HOME/scheduler.json"
