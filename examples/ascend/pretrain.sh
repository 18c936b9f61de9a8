#!/bin/bash
# All that a loop over RANK_ID and DEVICE_ID does. Run it on each server, in the folder that holds the code:
#   bash pretrain.sh hccl.json --epoch_size=1 --data_dir=/data/wiki
# It returns once the ranks are up. Leave --detach out to wait for their status.
table=$1
shift
exec bindlaunch --rank-table "$table" --hccl-connect-timeout 300 --ulimit nproc=unlimited \
    --rank-dir 'LOG{rank}' --stage '*.py' --stage src --detach --expand \
    run_pretrain.py --distribute=true --device_id='{device_id}' --device_num='{world_size}' "$@"
