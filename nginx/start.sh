#!/bin/sh
# Writes the part of nginx's config that differs between deployments, then runs nginx.
# With the argument "write", it only writes, for a reload.
#
#   UPSTREAM            the replicas: addresses, or one DNS name for all, each with its port
#   PROXY_SECRET_FILE   shared with the replicas
#   LISTEN              default 8080
#   TLS_DIR             TLS is on if this folder holds tls.crt and tls.key
#   REPLICA_TIMEOUT     seconds of silence after which a call moves to another replica
#   RUN_DIR             a folder to write in
set -eu
umask 077
ulimit -n "$(ulimit -H -n)" 2>/dev/null || :  # the usual 1,024 files are 500 streams
source=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${RUN_DIR:=/tmp/nginx}/site"
cd "$RUN_DIR"
cat "$source/nginx.conf" >nginx.conf

servers() {
  for server in $UPSTREAM; do
    case $server in
      [0-9]*) echo "server $server $1;" ;;
      *) echo "server $server $1 resolve;" ;;
    esac
  done
}
servers "max_fails=1 fail_timeout=2s" >site/replicas.conf
servers "max_fails=0" >site/every_replica.conf

# Started by root, workers would become nobody and lose access to this folder.
if [ "$(id -u)" = 0 ]; then echo "user root;"; fi >site/main.conf

secret=$(cat "$PROXY_SECRET_FILE")
case $secret in
  "" | *[!A-Za-z0-9+/=_-]*) echo "$PROXY_SECRET_FILE must hold one word of hex or base64" >&2; exit 1 ;;
esac

{
  echo "map \"\" \$proxy_secret { default \"$secret\"; }"
  echo "proxy_read_timeout ${REPLICA_TIMEOUT:=9}s; proxy_send_timeout ${REPLICA_TIMEOUT}s;"
  if grep -q resolve site/replicas.conf; then
    echo "resolver $(awk '$1 == "nameserver" { print ($2 ~ /:/ ? "[" $2 "]" : $2); exit }' /etc/resolv.conf) valid=1s ipv6=off;"
    echo "resolver_timeout 1s;"
  fi
} >site/http.conf

if [ -e "${TLS_DIR:-/nonexistent}/tls.crt" ]; then
  ln -sfn "$TLS_DIR" site/tls
  echo "listen ${LISTEN:-8080} ssl backlog=4096; http2 on; ssl_protocols TLSv1.2 TLSv1.3; ssl_session_cache shared:tls:10m;"
  echo "ssl_certificate site/tls/tls.crt; ssl_certificate_key site/tls/tls.key;"
else
  echo "listen ${LISTEN:-8080} backlog=4096;"
fi >site/listen.conf

[ "${1:-}" = write ] || exec "${NGINX_BINARY:-nginx}" -e stderr -p "$PWD/" -c nginx.conf
