#!/bin/sh
# Everything that runs from the Redis image, in the current folder:
#
#   secrets     generate the stack's secrets, once
#   server      a Redis server; with HA=1, one of three, that starts as a replica unless it is PRIMARY
#   sentinel    one of three Sentinels
#   cli ...     redis-cli, logged in
#
#   SECRETS (a folder)   HOST and PORT (its own)   PRIMARY ("host port", at first start)   BIND
#   NUMBER (a Sentinel's: 1, 2 or 3)
set -eu
: "${SECRETS:=/secrets}" "${HOST:=127.0.0.1}" "${PORT:=6379}"
role=$1
shift

if [ "$role" = secrets ]; then
  for name in redis-password proxy-secret; do
    [ -s $name ] || { od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >$name.new && mv $name.new $name; }
  done
  chmod 640 redis-password  # nginx, which is not in the group, has no need of it
  chmod 644 proxy-secret
  exit
fi

# The password goes through a file or the environment, never the command line.
password=$(cat "$SECRETS/redis-password")
umask 077

listener() {
  echo "bind ${BIND:-* -::*}"
  echo "port $PORT"
  echo "requirepass $password"
}

server() {
  listener
  echo 'maxmemory-policy noeviction'  # an evicted key is a lost count
  echo 'appendonly yes'
  echo 'appendfsync always'  # a write is on disk before it is acknowledged
  echo 'save ""'
}

ha_server() {
  server
  echo "masterauth $password"
  echo "replica-announce-ip $HOST"
  echo 'min-replicas-to-write 1'  # a primary that was cut off takes no writes
  echo 'repl-diskless-sync-delay 0'
  [ "$HOST $PORT" = "$PRIMARY" ] || echo "replicaof $PRIMARY"
}

sentinel() {
  listener
  echo 'sentinel resolve-hostnames yes'  # containers change address
  echo 'sentinel announce-hostnames yes'
  echo "sentinel announce-ip $HOST"
  echo "sentinel monitor redis $PRIMARY 2"
  echo "sentinel auth-pass redis $password"
  # Staggered: Sentinels that notice together may split the vote, and then wait twice the failover timeout.
  echo "sentinel down-after-milliseconds redis $((900 + 300 * ${NUMBER:-1}))"
  echo 'sentinel failover-timeout redis 2500'
}

case $role:${HA:-} in
  cli:*)
    REDISCLI_AUTH=$password exec redis-cli -p "$PORT" "$@" ;;
  # Redis and Sentinel rewrite ha.conf as the primary moves, so it is written only once.
  server:1)
    [ -s ha.conf ] || ha_server >ha.conf
    exec redis-server ./ha.conf ;;
  sentinel:1)
    [ -s ha.conf ] || sentinel >ha.conf
    exec redis-server ./ha.conf --sentinel ;;
  server:)
    if grep -qs '^replicaof' ha.conf; then
      echo "This Redis is a replica, and may lack the newest writes. Start it with HA=1." >&2
      exit 1
    fi
    rm -f ha.conf
    server >redis.conf
    exec redis-server ./redis.conf ;;
  *)
    echo "The ha profile needs HA=1 in the environment too." >&2
    exit 1 ;;
esac
