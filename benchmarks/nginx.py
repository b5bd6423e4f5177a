"""nginx on loopback, serving a folder. Under /slow/ it waits 50 ms before each reply."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.nginx import nginx_server


@contextmanager
def nginx(folder):
    """Run Debian's nginx with libnginx-mod-http-echo. Yield its URL, and its log of the time when each reply ended."""
    Path(folder).chmod(0o755)
    log = Path(folder, "nginx", "times")
    server = f"""
        root {folder}; sendfile on; access_log {log} times buffer=64k flush=100ms;
        location ~ ^/slow(/.*) {{ echo_sleep 0.05; echo_exec $1; }}"""
    with nginx_server(log.parent, server, listen="backlog=4096", modules=["ngx_http_echo_module"]) as port:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", log=log)
