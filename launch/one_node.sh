#!/usr/bin/env bash
# One rank on each visible GPU of this machine.
#
#   launch/one_node.sh video.mp4 --prompt "What happens?" [--gpus 4]
set -euo pipefail

exec tpinfer "$@"
