"""`muster serve`: starts Ray, the API and the scheduler, and stops them all."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from muster.home import Home
from muster.wire.redaction import redact
from muster.wire.uris import scheme_of
from muster_service.boot import embedded_ray, file_server, preflight
from muster_service.settings import Deployment, Settings
from muster_workers.base.memory import seldom_collecting

# A joined cluster was started elsewhere, and has not inherited the variables with these prefixes.
_FORWARDED_VARIABLES = ("AWS_", "HF_TOKEN", "HF_ENDPOINT", "HF_HUB_", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_SIGNAL_CHECK_S = 0.2


def serve(flags: dict[str, Any], *, stop_with_stdin: bool = False) -> None:
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        try:
            _interrupt_on_signals()
            if stop_with_stdin:
                threading.Thread(target=_interrupt_at_end_of_stdin, daemon=True).start()
            _start(preflight.read_settings(flags), stack)
            while True:  # A signal that another thread gets would not interrupt an endless wait.
                time.sleep(_SIGNAL_CHECK_S)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda *_: None)  # a second Ctrl-C must not cut the clean-up short


def _start(settings: Settings, stack: ExitStack) -> None:
    home = Home(settings.home)
    stack.enter_context(preflight.lock_home(home))
    token = settings.token or SecretStr(embedded_ray.persistent_secret(home.token_file))
    for secret in ("MUSTER_TOKEN", "MUSTER_DATABASE", "MUSTER_MLFLOW_URI", "MUSTER_MLFLOW_TOKEN"):
        os.environ.pop(secret, None)  # or every rank would inherit it
    if not settings.ray_address:
        settings.port = stack.enter_context(preflight.reserved_port(settings.host, settings.port))
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    preflight.migrate(settings)
    preflight.probe_store(settings.store)
    file_links = None
    if scheme_of(settings.store) != "s3":
        listener = preflight.listener(settings.host, settings.file_port, "MUSTER_FILE_PORT")
        file_links = stack.enter_context(file_server.serving(Path(settings.store), listener, settings.public_store_url))
    if settings.ray_address:
        environment = {
            name: value for name, value in os.environ.items() if name.upper().startswith(_FORWARDED_VARIABLES)
        }
    else:
        environment = embedded_ray.isolate(home.path, dashboard=settings.dashboard)

    with seldom_collecting():
        from muster_service.boot import launch  # this imports Ray, which reads its variables on import

    rays_dashboard = stack.enter_context(launch.ray_cluster(settings))
    settings.dashboard_url = settings.dashboard_url or rays_dashboard
    _interrupt_on_signals()  # Ray has replaced the handlers
    if settings.ray_address:
        settings.port = stack.enter_context(launch.lock_cluster(settings))
    else:
        settings.node_cache = settings.node_cache or home.path / "cache"
    settings.public_url = settings.public_url or _url(settings)
    cluster_name = launch.cluster_name() if settings.ray_address else f"{socket.gethostname()}:{home.path}"
    stack.enter_context(launch.service(Deployment(settings, token, cluster_name, environment, file_links)))
    url = _url(settings)
    home.url_file.write_text(url + "\n")
    home.starting_file.unlink()
    ray_token = os.environ.get("RAY_AUTH_TOKEN_PATH")
    print("Muster is ready. Ctrl-C stops it.")
    print(f"  API        {url}")
    print(f"  Jobs page  {url}  (`muster open` signs you in)")
    dashboard = redact(settings.dashboard_url or "none")
    print(f"  Dashboard  {dashboard}" + (f"  (its token is in {ray_token})" if ray_token else ""))
    print(f"  Token      {'from MUSTER_TOKEN' if settings.token else f'in {home.token_file}'}")
    print(f"  Artifacts  {settings.store}", flush=True)
    if settings.ray_address and scheme_of(settings.store) != "s3":
        print("Every node must see that folder at the same path; otherwise use --store s3://...", flush=True)
    stack.callback(_print_if_possible, "Stopping. Unfinished jobs resume at the next start.")


def _url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def _print_if_possible(text: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(text, flush=True)


def _interrupt_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def _interrupt_at_end_of_stdin() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
