#!/usr/bin/env bash
# A server on one whole node, or on several. The job's log says where it listens. Others on the cluster can reach it,
# so give it a key:
#
#   TPINFER_API_KEY=... sbatch -p PARTITION -A ACCOUNT slurm/serve.sbatch Qwen/Qwen3-VL-30B-A3B-Instruct --host 0.0.0.0
#
#SBATCH --job-name=tpinfer
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@120
set -euo pipefail

exec srun --cpu-bind=none tpinfer serve "$@"
