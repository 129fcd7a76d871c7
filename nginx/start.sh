#!/bin/sh
# Writes the part of nginx's config that differs between deployments, then runs nginx.
# With the argument "write", it only writes, for a reload.
#
#   UPSTREAM            the replicas: addresses, or one DNS name for all, each with its port
#   PROXY_SECRET_FILE   shared with the replicas
#   LISTEN              default 8080
#   TLS_DIR             TLS is on if this folder holds tls.crt and tls.key
#   REPLICA_TIMEOUT     seconds of silence after which a call moves to another replica
#   STUCK_SECONDS       how long a worker's event loop may be blocked before gunicorn replaces it
#   RUN_DIR             a folder to write in
set -eu
umask 077  # site/http.conf holds the secret
# Allow as many open files as the system does: the usual limit of 1,024 is only enough for 500 streams.
ulimit -n "$(ulimit -H -n)" 2>/dev/null || true
source=$(cd "$(dirname "$0")" && pwd)
: "${RUN_DIR:=/tmp/nginx}" "${LISTEN:=8080}" "${REPLICA_TIMEOUT:=9}" "${STUCK_SECONDS:=180}"  # the defaults
mkdir -p "$RUN_DIR/site"
cd "$RUN_DIR"
cat "$source/nginx.conf" >nginx.conf  # cp would copy a read-only mode, and fail the next time

# servers OPTIONS: a line for each replica. nginx looks a name up again as replicas come and go.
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

# This file goes when the replicas change, which tells an nginx worker from before a reload that its list is outdated.
current=site/current-$(cksum <site/replicas.conf | cut -d ' ' -f 1)
touch "$current"
find site -name 'current-*' ! -path "$current" -delete

# If root starts nginx, its workers would by default run as nobody, who cannot read this folder.
if [ "$(id -u)" = 0 ]; then echo "user root;"; fi >site/main.conf

# The secret goes into the config and into a header, so it may hold no quote, space or dollar sign.
secret=$(cat "$PROXY_SECRET_FILE")
case $secret in
  "" | *[!A-Za-z0-9+/=_-]*) echo "$PROXY_SECRET_FILE must hold one word of hex or base64" >&2; exit 1 ;;
esac

# nginx does not read /etc/resolv.conf itself, and wants an IPv6 address in brackets.
nameserver() {
  address=$(awk '$1 == "nameserver" { print $2; exit }' /etc/resolv.conf)
  case $address in
    *:*) echo "[$address]" ;;
    *) echo "$address" ;;
  esac
}

{
  echo "map \"\" \$proxy_secret { default \"$secret\"; }"
  echo "map \"\" \$current_file { default $current; }"
  echo "proxy_read_timeout ${REPLICA_TIMEOUT}s; proxy_send_timeout ${REPLICA_TIMEOUT}s;"
  if grep -q resolve site/replicas.conf; then
    echo "resolver $(nameserver) valid=1s ipv6=off;"  # so a new replica is found within a second
    echo "resolver_timeout 1s;"
  fi
} >site/http.conf
patience=$((STUCK_SECONDS + REPLICA_TIMEOUT))
echo "proxy_read_timeout ${patience}s; proxy_send_timeout ${patience}s;" >site/wait_for_blocked_worker.conf

# The backlog is for many clients that connect at once, as after a restart. The default is 511.
if [ -e "${TLS_DIR:-/nonexistent}/tls.crt" ]; then
  ln -sfn "$TLS_DIR" site/tls
  echo "listen $LISTEN ssl backlog=4096; http2 on; ssl_protocols TLSv1.2 TLSv1.3; ssl_session_cache shared:tls:10m;"
  echo "ssl_certificate site/tls/tls.crt; ssl_certificate_key site/tls/tls.key;"
else
  echo "listen $LISTEN backlog=4096;"
fi >site/listen.conf

if [ "${1:-}" = write ]; then exit; fi
rm -f pause.sock  # left by an nginx that was killed
exec "${NGINX_BINARY:-nginx}" -e stderr -p "$PWD/" -c nginx.conf
