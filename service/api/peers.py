"""Which user of this machine is at the other end of a loopback connection. Linux tells, through sock_diag(7)."""

import os
import socket
import struct
from contextlib import suppress
from functools import cache

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")
"""nlmsghdr: length, type and flags."""
_ANSWER = struct.Struct("=xB62xII")
"""inet_diag_msg: state, user and inode."""


def is_another_user(client: Address, server: Address) -> bool:
    """Root is no other, since it can read the home anyway. False where the system cannot tell."""
    return can_tell_users_apart() and _user_at(client, server) not in (os.geteuid(), 0)


@cache
def can_tell_users_apart() -> bool:
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as probe:
        return _user_at(probe.getsockname(), probe.getpeername()) == os.geteuid()


def _user_at(client: Address, server: Address) -> int | None:
    """/proc/net/tcp says the same, but reading it takes milliseconds, and this is asked for every request."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    # Other systems have no AF_NETLINK.
    with suppress(AttributeError, OSError, struct.error):
        hosts = (socket.inet_pton(family, host) for host in (client[0], server[0]))
        question = (  # inet_diag_req_v2: a TCP socket in any state, on any interface, with any cookie.
            struct.pack("=BB2xI", family, socket.IPPROTO_TCP, _ANY)
            + struct.pack("!HH16s16s", client[1], server[1], *hosts)
            + struct.pack("=III", 0, _ANY, _ANY)
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + question)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
        _, kind, _ = _HEADER.unpack_from(reply)
        state, user, inode = _ANSWER.unpack_from(reply, _HEADER.size)
        # A socket that was closed has no inode and is listed as root's. Once it is gone, a listener may be found.
        if kind == _SOCK_DIAG_BY_FAMILY and inode and state != _TCP_LISTEN:
            return user
    return None
