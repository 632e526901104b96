# Sourced by dist_train.sh and dist_test.sh. It takes the number of ranks, a tool and its arguments.
start_ranks() {
  exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NNODES:-1}" --node-rank "${NODE_RANK:-0}" --nproc-per-node "$1" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "${PORT:-29500}" \
    "$(dirname "${BASH_SOURCE[0]}")/$2" "${@:3}"
}
