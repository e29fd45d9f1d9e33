"""`send`: aims UDP at loopback through eth0. `listen`: prints what arrives, up to "end"."""

import contextlib
import socket
import struct
import sys

if sys.argv[1] == "listen":
    listener = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    listener.bind(("::", 9999))
    open("listening", "w").close()
    while (data := listener.recv(99)) != b"end":
        print(data.decode())
else:
    eth0 = socket.if_nametoindex("eth0")
    ipv4 = (0, 8, struct.pack("i4s4s", eth0, socket.inet_aton("192.0.2.2"), b""))
    source = socket.inet_pton(socket.AF_INET6, "2001:db8::2")
    ipv6 = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, struct.pack("16si", source, eth0))
    for family, address, through_eth0 in [
        (socket.AF_INET, "127.0.0.1", ipv4),
        (socket.AF_INET, "127.1.2.3", ipv4),
        (socket.AF_INET6, "::1", ipv6),
    ]:
        sender = socket.socket(family, socket.SOCK_DGRAM)
        with contextlib.suppress(OSError):
            sender.sendmsg([address.encode()], [through_eth0], 0, (address, 9999))
