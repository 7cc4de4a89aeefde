#!/usr/bin/env bash
# One whole node, with a rank on each of its GPUs. Submit from a shell in which `tpinfer` is on the PATH:
#
#   sbatch -p PARTITION -A ACCOUNT slurm/one_node.sbatch video.mp4 --prompt "What happens?"
#
#SBATCH --job-name=tpinfer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@120
set -euo pipefail

exec srun --cpu-bind=none tpinfer "$@"
