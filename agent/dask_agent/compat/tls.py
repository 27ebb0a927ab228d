"""What Tornado's TLS needs before a cluster can rely on it."""

import ssl
from contextlib import suppress
from functools import cache
from typing import Any

from tornado.iostream import SSLIOStream


@cache
def mend_tls() -> None:
    tornados_init, tornados_close = SSLIOStream.__init__, SSLIOStream.close

    def init(stream: SSLIOStream, socket: Any, *args: Any, **options: Any) -> None:
        """Or it reads all of the system's certificates, for a context that it will not use."""
        if isinstance(socket, ssl.SSLSocket):
            options.setdefault("ssl_options", socket.context)
        tornados_init(stream, socket, *args, **options)

    def close(stream: SSLIOStream, exc_info: Any = False) -> None:
        """Keep one dead peer from breaking the thread's other connections.

        With OpenSSL 3.4 and later, Python leaves a failed write in the thread's queue of errors,
        and then raises it for healthy sockets too (python/cpython#148594).
        """
        if exc_info and ssl.OPENSSL_VERSION_INFO >= (3, 4):
            with suppress(ssl.SSLError):  # whose raising empties the queue
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
        tornados_close(stream, exc_info)

    SSLIOStream.__init__ = init  # type: ignore[method-assign, assignment]
    SSLIOStream.close = close  # type: ignore[method-assign, assignment]
