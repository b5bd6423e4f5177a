"""A stand-in for KubeRay and the kubelet, which runs an installed RayService with a process for each pod.

Only addresses, ports and folders are changed, so that two clusters fit on this machine's loopback.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

import muster
from tests.support.kubernetes import groups_of
from tests.support.needs import program
from tests.support.ports import free_port
from tests.support.waiting import until

_INHERITED = (
    "AWS_EC2_METADATA_DISABLED",
    "GLOO_SOCKET_IFNAME",
    "PYDANTIC_DISABLE_PLUGINS",
    "PYTHONPATH",
    "RAY_USAGE_STATS_REPORT_URL",
)
# What KubeRay gives a RayService's pods, unless they have their own.
_DEFAULTS = {
    "RAY_timeout_ms_task_wait_for_death_info": "0",
    "RAY_gcs_server_request_timeout_seconds": "5",
    "RAY_SERVE_KV_TIMEOUT_S": "5",
}
# The `ray` command, which by itself joins no cluster while it is kept to 127.0.0.1.
_RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda *_: "127.0.0.1"
main()
"""


def ray_container(group, added):
    """Return the command that KubeRay's `BuildPod` gives a group's Ray container, and the variable that it adds.

    `added` has the flags for `ray start` besides the group's own. A flag whose value is None takes none.
    """
    template, params = group["template"], added | group["rayStartParams"]
    container = template["spec"]["containers"][0]
    flags = [f"--{name}" if value is None else f"--{name}={value}" for name, value in sorted(params.items())]
    ray_start = " ".join(["ray start", *flags])
    command = [*container.get("command", []), *container.get("args", [])]
    is_kept = template["metadata"]["annotations"].get("ray.io/overwrite-container-cmd", "").lower() == "true"
    if not is_kept and "ray start" not in " ".join(command):
        script = " && ".join(filter(None, [" ".join(command), f"ulimit -n 65536; {ray_start}"]))
        command = ["/bin/bash", "-c", "--", script]
    return command, {"KUBERAY_GEN_RAY_START_CMD": ray_start}


def install_programs(folder, ray):
    """Give a new folder the image's `tini`, and a `ray` command with this Python source. Return the folder."""
    folder.mkdir()
    (folder / "tini").symlink_to(program("tini"))
    (folder / "ray").write_text(f"#!{sys.executable}\n{ray}")
    (folder / "ray").chmod(0o755)
    return folder


class PodCluster:
    def __init__(self, release, dashboard_port):
        ray_service, self._secrets = release.ray_service(), release.secrets()
        self.groups = groups_of(ray_service)
        self._spec = ray_service["spec"]
        self._folder = Path(tempfile.mkdtemp(prefix="pods"))  # short, since sockets live under it
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes cloud metadata addresses
        self._programs, self._agent_ports = install_programs(self._folder / "bin", _RAY), {}
        self._pods, self._gcs_port, self._dashboard_port = [], free_port(), dashboard_port
        self.ray_token = self._secrets[self._spec["rayClusterConfig"]["authOptions"]["secretName"]]["auth_token"]
        headers = {"Authorization": f"Bearer {self.ray_token}"}
        self.dashboard = httpx.Client(base_url=f"http://127.0.0.1:{dashboard_port}", headers=headers, timeout=90)
        self._head_port, self._api_port = free_port(), free_port()
        self.head_url = f"http://127.0.0.1:{self._head_port}"
        self.url = f"http://127.0.0.1:{self._api_port}" if "api" in self.groups else self.head_url
        """The URL of the pod that the chart's Service selects."""
        self.client = muster.Client(self.url, self._environment("head")["MUSTER_TOKEN"])

    def __enter__(self):
        try:
            head = {"head": None, "port": self._gcs_port, "no-monitor": None, "ray-client-server-port": free_port()}
            self._start("head", head | {"dashboard-host": "127.0.0.1", "dashboard-port": self._dashboard_port})
            until(lambda: all(self._answers("head", url) for url in self._heads_probes()))
            config = yaml.safe_load(self._spec["serveConfigV2"])
            config["http_options"] |= {"host": "127.0.0.1", "port": self._head_port}
            self.dashboard.put("/api/serve/applications/", json=config).raise_for_status()
            for name, group in self.groups.items():
                for _ in range(group.get("replicas", 0)):
                    self.add_worker(name)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for pod in self._pods:
            pod.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def serving(self):
        until(self._serves, timeout=180)
        return self

    def add_worker(self, group):
        """Start a pod of the group, and wait until it is ready if it has a readiness probe."""
        self._start(group, {"address": f"127.0.0.1:{self._gcs_port}"})
        if "readinessProbe" in self.container(group):
            until(lambda: all(self._answers(group, url) for url in self._probe_urls(group, "readinessProbe")))

    def failing_probes(self):
        """Return the URLs that fail now, of those that the kubelet and KubeRay ask of each group's newest pod."""
        urls = [
            url
            for group in self._agent_ports
            for kind in ("livenessProbe", "readinessProbe")
            for url in self._probe_urls(group, kind)
        ]
        return [url for url in (*urls, f"{self.head_url}/-/healthz") if not httpx.get(url, timeout=60).is_success]

    def proxy_health(self, url):
        """Return the status of the check by which KubeRay admits a pod to a Service, or None if it has no proxy."""
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/-/healthz", timeout=60).status_code

    def processes(self):
        pods = [psutil.Process(pod.pid) for pod in self._pods if pod.poll() is None]
        return [*pods, *(child for pod in pods for child in pod.children(recursive=True))]

    def output(self, group):
        """Return what `kubectl logs` would show."""
        return (self._folder / f"{group}.log").read_text()

    def run_in(self, container, **variables):
        environment = self._base_environment() | self._variables(container) | variables
        return subprocess.run(container["command"], env=environment, capture_output=True, text=True, check=False)

    def run_pre_stop(self, group):
        command = self.container(group)["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run(command, env=self._environment(group), check=True)

    def container(self, group):
        return self.groups[group]["template"]["spec"]["containers"][0]

    def _start(self, group, added):
        self._agent_ports[group] = free_port()
        memory = int(self.container(group)["resources"]["limits"]["memory"].removesuffix("Gi")) << 30
        params = {"block": None, "memory": memory, "dashboard-agent-listen-port": self._agent_ports[group]}
        params["temp-dir"] = self._folder / group  # or two pods that start together take the same socket's name
        params |= {"min-worker-port": 0, "max-worker-port": 0} | added
        command, variables = ray_container(self.groups[group], params)
        with (self._folder / f"{group}.log").open("ab") as output:
            options = {"cwd": self._folder, "stdout": output, "stderr": output}
            self._pods.append(subprocess.Popen(command, env=self._environment(group) | variables, **options))

    def _environment(self, group):
        variables = self._variables(self.container(group))
        if variables.get("MUSTER_LOG_FILE") == "/proc/1/fd/1":  # a container's own output
            variables["MUSTER_LOG_FILE"] = str(self._folder / f"{group}.log")
        variables |= {name: f"{self._folder}{path}" for name, path in variables.items() if path.startswith("/cache/")}
        injected = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.ray_token, "RAY_CLUSTER_NAME": self._folder.name}
        return (
            self._base_environment() | _DEFAULTS | variables | injected | {"RAY_ADDRESS": f"127.0.0.1:{self._gcs_port}"}
        )

    def _base_environment(self):
        return {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
            "PATH": f"{self._programs}:{Path(sys.executable).parent}:{os.defpath}",
            "TINI_SUBREAPER": "1",  # so that it gets the pod's orphans without being PID 1
            "HOME": str(self._folder),
            "RAY_TMPDIR": str(self._folder),
            "RAY_SERVE_WORKER_PROXY_HTTP_PORT": str(self._api_port),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray takes 127.0.0.1 as its address
        }

    def _variables(self, container):
        def value(variable):
            reference = variable.get("valueFrom", {}).get("secretKeyRef")
            return self._secrets[reference["name"]][reference["key"]] if reference else variable["value"]

        return {variable["name"]: value(variable) for variable in container["env"]}

    def _probe_urls(self, group, kind):
        """Return the URLs that a probe asks: the chart's own, or else those of the probe that KubeRay adds."""
        agent = f"http://127.0.0.1:{self._agent_ports[group]}"
        proxy = self.head_url if group == "head" else f"http://127.0.0.1:{self._api_port}"
        if probe := self.container(group).get(kind):
            server = {52365: agent, 8000: proxy, "serve": proxy}[probe["httpGet"]["port"]]
            return [server + probe["httpGet"]["path"]]
        if kind == "readinessProbe" and group != "head":
            return [f"{agent}/api/local_raylet_healthz", f"{proxy}/-/healthz"]
        return [f"{agent}/api/healthz"]

    def _heads_probes(self):
        """Return the two URLs that must answer before KubeRay deploys anything."""
        raylet = f"http://127.0.0.1:{self._agent_ports['head']}/api/local_raylet_healthz"
        return self.dashboard.base_url.join("/api/gcs_healthz"), raylet

    def _answers(self, group, url):
        assert all(pod.poll() is None for pod in self._pods), self.output(group) + self._raylets_errors()
        with suppress(httpx.TransportError):
            return httpx.get(url).is_success

    def _raylets_errors(self):
        """Return the raylets' error output, which `ray start` does not show."""
        return "".join(path.read_text() for path in self._folder.glob("*/session_latest/logs/raylet.err"))

    def _serves(self):
        application = self.dashboard.get("/api/serve/applications/").json()["applications"].get("muster", {})
        assert application.get("status") != "DEPLOY_FAILED", application
        return application.get("status") == "RUNNING" and self._answers("head", f"{self.url}/readyz")
