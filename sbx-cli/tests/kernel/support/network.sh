#!/bin/bash
# Run in new pid, mount and network namespaces. Makes them a machine (192.0.2.2) with a way out to
# one other host (192.0.2.1), starts a service on each, and runs its arguments.
set -euo pipefail
serve() { exec python3 -m http.server --bind "$1" --directory "$2" 8080 >/dev/null 2>&1; }
export -f serve
mkdir outside machine
echo outside >outside/index.html
echo machine >machine/index.html

unshare --net sleep 300 &
outside=$!
while [ "$(readlink /proc/$outside/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link set lo up
ip link add eth0 type veth peer name eth0 netns $outside
ip address add 192.0.2.2/24 dev eth0
ip link set eth0 up
ip route add default via 192.0.2.1
ip address add 2001:db8::2/64 dev eth0 nodad
ip route add default via 2001:db8::1
nsenter --target $outside --net bash -c \
    'ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up; serve 192.0.2.1 outside' &
serve 127.0.0.1 machine &

# A resolver on loopback, as systemd's is, that gives every name the outside address.
echo 'nameserver 127.0.0.53' >resolv.conf
mount --bind resolv.conf /etc/resolv.conf
python3 -c '
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(("127.0.0.53", 53))
while True:
    query, asker = s.recvfrom(512)
    answer = bytes.fromhex("c00c 0001 0001 0000003c 0004 c0000201") if query[-3] == 1 else b""
    counts = bytes([0, 1, 0, len(answer) > 0, 0, 0, 0, 0])
    s.sendto(query[:2] + b"\x81\x80" + counts + query[12:] + answer, asker)
' &

for host in 127.0.0.1 192.0.2.1 example.test; do
    timeout 30 bash -c "until curl -s $host:8080 >/dev/null; do sleep 0.05; done"
done
"$@"
