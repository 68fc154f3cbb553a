#!/usr/bin/env bash
# Sends each conversation back to the host that holds it: run.sh SERVER_URL...
# Needs `pip install vllm-router`, and nginx with its JavaScript module.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 SERVER_URL..." >&2; exit 2; }
: "${LISTEN:=127.0.0.1:8080}" "${ROUTER_PORT:=30000}" "${METRICS_PORT:=29000}"
: "${NJS_MODULE:=/usr/lib/nginx/modules/ngx_http_js_module.so}"

here=$(dirname "$0")
folder=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -r "$folder"' EXIT
cp "$here/session.js" "$folder"
sed "s|NJS_MODULE|$NJS_MODULE|; s|LISTEN|$LISTEN|; s|ROUTER_PORT|$ROUTER_PORT|" \
  "$here/nginx.conf" >"$folder/nginx.conf"

# A request gets 5 tries, so a stopped server must be given up on before the last.
vllm-router --worker-urls "$@" --policy sticky_least_loaded --host 127.0.0.1 --port "$ROUTER_PORT" \
  --prometheus-host 127.0.0.1 --prometheus-port "$METRICS_PORT" --cb-failure-threshold 4 &
SESSION_SECRET=$(head -c 32 /dev/urandom | base64) PATH=$PATH:/usr/sbin \
  nginx -e stderr -p "$folder" -c nginx.conf &
wait -n
