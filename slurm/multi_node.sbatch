#!/usr/bin/env bash
# One model over several whole nodes. tpinfer takes the meeting host and a port for this job from SLURM.
#
#   sbatch -p PARTITION -A ACCOUNT [--nodes 4] slurm/multi_node.sbatch video.mp4 --model Qwen/Qwen3-VL-235B-A22B-Instruct
#
# With -pp and the number of nodes, each node is a pipeline stage, and far less crosses the network.
#
#SBATCH --job-name=tpinfer
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@120
set -euo pipefail

exec srun --cpu-bind=none tpinfer "$@"
