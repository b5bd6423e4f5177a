"""Debian's nginx, on loopback."""

import signal
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.needs import program
from tests.support.ports import free_port
from tests.support.servers import running


@contextmanager
def nginx_server(state, server, listen="", modules=()):
    """Run it with these directives of a server and with its files in the new folder `state`. Yield its port."""
    nginx, port = Path(program("nginx")), free_port()
    state.mkdir()
    loaded = "".join(f"load_module {nginx.parents[1]}/lib/nginx/modules/{name}.so;" for name in modules)
    temporary = "".join(f"{kind}_temp_path {state};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (state / "conf").write_text(f"""
        {loaded} daemon off; pid {state}/pid; error_log {state}/errors; worker_rlimit_nofile 8192;
        events {{ worker_connections 4096; }}
        http {{
            {temporary} access_log off;
            server {{ listen 127.0.0.1:{port} {listen}; {server} }}
        }}""")

    def answers():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with running([nginx, "-c", state / "conf", "-e", state / "errors"], answers, signal.SIGTERM):
        yield port
