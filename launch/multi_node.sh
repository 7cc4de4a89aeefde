#!/usr/bin/env bash
# Run this on every node, with the same arguments but for NODE_RANK. The node with rank 0 is HOST, and prints.
#
#   launch/multi_node.sh NODES NODE_RANK HOST[:PORT] video.mp4 --prompt "What happens?"
set -euo pipefail

if (($# < 4)); then
    echo "usage: $0 NODES NODE_RANK HOST[:PORT] [arguments for tpinfer ...]" >&2
    exit 2
fi
export TPINFER_NODES=$1 TPINFER_NODE_RANK=$2 MASTER_ADDR=${3%:*} MASTER_PORT=29500
[[ $3 != *:* ]] || MASTER_PORT=${3##*:}
shift 3

exec tpinfer "$@"
