"""nginx on loopback, serving a folder. /slow/ waits 50 ms before each reply, and /echo sends back its query."""

from contextlib import contextmanager
from pathlib import Path

from tests.support.nginx import nginx_server


@contextmanager
def nginx(folder):
    """Run Debian's nginx with libnginx-mod-http-echo. Yield its URL."""
    Path(folder).chmod(0o755)
    server = f"""
        root {folder}; sendfile on;
        location /echo {{ return 200 $args; }}
        location ~ ^/slow(/.*) {{ echo_sleep 0.05; echo_exec $1; }}"""
    with nginx_server(Path(folder, "nginx"), server, listen="backlog=4096", modules=["ngx_http_echo_module"]) as port:
        yield f"http://127.0.0.1:{port}"
