#!/bin/bash
# sbatch examples/job.sbatch examples/preemptible.py state.txt
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
# For the node, and not --gpus-per-task, which can keep NCCL from reaching the other tasks' GPUs.
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# Two minutes before the limit, every rank gets SIGUSR2. They save, and rank 0 requeues the job.
#SBATCH --signal=USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit python "$@"
