#!/usr/bin/env bash
# Two replicas that share a store, on one machine: each has a home of its own, as a host would.
#
#   examples/shared/run.sh valkey|mooncake MODEL [vllm's flags]
#
# They serve on 127.0.0.1:8001 and :8002, and on GPUs 0 and 1. Ctrl-C ends all, and deletes the homes.
# Mooncake listens on every interface and has no passwords, so keep it to a private network.
set -euo pipefail
store=${1:-} && shift || true

folder=$(mktemp -d)
finish() {
  jobs -p | xargs -r kill 2>/dev/null || true
  wait
  rm -rf "$folder"
}
trap finish EXIT

case $store in
  valkey)
    password=$(openssl rand -hex 16)
    # With no eviction policy, a full server takes no more writes.
    printf '%s\n' "bind 127.0.0.1" "port 6390" "requirepass $password" 'save ""' \
      "maxmemory 4gb" "maxmemory-policy allkeys-lru" > "$folder/valkey.conf"
    "$(command -v valkey-server || command -v redis-server)" "$folder/valkey.conf" &
    export PENDRA_KV_SHARED=valkey://:$password@127.0.0.1:6390
    ;;
  mooncake)
    # The commands on the PATH are wrappers, which don't pass a signal on.
    programs=$(python -c 'import mooncake; print(mooncake.__path__[0])')
    "$programs/mooncake_master" --rpc_port=50051 &
    # This one holds the memory. Run one on each machine that is to give some.
    "$programs/mooncake_client" --host=127.0.0.1 --master_server_address=127.0.0.1:50051 \
      --metadata_server=P2PHANDSHAKE --global_segment_size=4GB &
    export PENDRA_KV_SHARED=mooncake://127.0.0.1:50051
    ;;
  *)
    echo "usage: $0 valkey|mooncake MODEL [vllm's flags]" >&2
    exit 2
    ;;
esac

# The same key on every host.
export PENDRA_KV_KEY_FILE=$folder/key PENDRA_KV_KEEPER=external PENDRA_KV_RAM=20%
openssl rand -hex 32 > "$PENDRA_KV_KEY_FILE"

for replica in 1 2; do
  export PENDRA_VLLM_HOME=$folder/replica-$replica
  pendra-vllm keeper &
  CUDA_VISIBLE_DEVICES=$((replica - 1)) \
    vllm serve "$@" --kv-connector pendra --host 127.0.0.1 --port 800$replica &
done
wait -n
