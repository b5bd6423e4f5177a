"""The chart against a real API server."""

import json
import os
import re
import subprocess
import tomllib
from importlib.metadata import version

import psutil
import pytest
import yaml
from pydantic import SecretStr
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.serve.schema import ServeDeploySchema

from muster_service.boot.app import PAGES, create_app
from muster_service.policy.packing import nodes_at_most
from muster_service.settings import Deployment, Settings
from tests.support.kuberay import install_programs, ray_container
from tests.support.kubernetes import CHART, groups_of
from tests.support.needs import missing, program
from tests.support.waiting import until

EXAMPLES = sorted(path.name.removesuffix("-values.yaml") for path in CHART.glob("ci/*-values.yaml"))


# A `ray` command that leaves an orphan, says how it was started, and exits with 42 on SIGTERM.
ORPHANING_RAY = """
import json, os, resource, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
os.system("sleep 600 &")
print(json.dumps({"arguments": sys.argv[1:], "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)}), flush=True)
while True:
    signal.pause()
"""


def container_of(group):
    return group["template"]["spec"]["containers"][0]


def pod_of(group, namespace):
    metadata = group["template"]["metadata"] | {"name": group["groupName"], "namespace": namespace}
    return group["template"] | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}


def variables_of(group):
    return {each["name"]: each.get("value") for each in group["template"]["spec"]["containers"][0]["env"]}


def rendered(kubernetes, example, *flags, name="muster"):
    text = kubernetes.run("helm", "template", name, CHART, "-f", CHART / f"ci/{example}-values.yaml", *flags).stdout
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_installs_and_upgrades_and_keeps_its_tokens(kubernetes, example, monkeypatch):
    release = kubernetes.release()
    assert re.search(r"condition=Ready .*\n *helm test", release.deploy(example))
    tokens, first = release.secrets()["muster-tokens"], release.ray_service()
    assert len({tokens["admin_token"], tokens["auth_token"]}) == 2
    assert "condition=UpgradeInProgress=false" in release.deploy(example)  # it is Ready all along
    assert release.ray_service()["spec"] == first["spec"]  # or every upgrade would replace the cluster
    release.deploy(example, {"image": {"tag": "next"}})
    service = release.ray_service()
    groups = groups_of(service)
    assert groups["head"]["template"]["spec"]["containers"][0]["image"].endswith(":next")
    assert release.secrets()["muster-tokens"] == tokens

    # The API server checks a pod, and its security, far better than it does a template.
    pods = [group["template"] for group in groups.values()] + [
        yaml.safe_load(release.helm("get", "hooks", "muster").stdout)
    ]
    for number, pod in enumerate(pods):
        pod |= {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"] |= {"name": f"pod-{number}", "namespace": release.namespace}
    kubernetes.create(*pods, dry_run=True)

    ServeDeploySchema(**yaml.safe_load(service["spec"]["serveConfigV2"]))
    for name, value in variables_of(groups["head"]).items():
        assert name.removeprefix("MUSTER_").lower() in Settings.model_fields or not name.startswith("MUSTER_")
        monkeypatch.setenv(name, value or "a secret")
    assert Settings().drain_s < service["spec"]["rayClusterDeletionDelaySeconds"]
    assert not [name for name in variables_of(groups["cpu"]) if name.startswith("MUSTER_")]

    [selector] = (each["spec"]["selector"] for each in release.objects("services").values())
    labels = {
        name: group["template"]["metadata"]["labels"] | {"ray.io/serve": "true"} for name, group in groups.items()
    }
    assert [name for name in groups if selector.items() <= labels[name].items()] == [
        "api" if "api" in groups else "head"
    ]
    assert "app.kubernetes.io/name" not in labels["head"]
    assert (
        service["spec"]["rayClusterConfig"]["autoscalerOptions"]["command"] == container_of(groups["head"])["command"]
    )

    release.helm("uninstall", "muster")
    assert release.secrets()["muster-tokens"] == tokens


def test_rays_autoscaler_and_muster_see_the_same_groups(kubernetes):
    service = rendered(kubernetes, "gpu")["RayService", "muster"]
    cluster = {"metadata": {"name": "muster", "namespace": "default"}, "spec": service["spec"]["rayClusterConfig"]}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert {name: (each["min_workers"], each["max_workers"], each["resources"]) for name, each in types.items()} == {
        "headgroup": (0, 0, {"CPU": 0, "GPU": 0, "memory": 8 << 30}),
        "cpu": (0, 10, {"CPU": 7, "GPU": 0, "memory": 26 << 30}),
        "gpu": (0, 8, {"CPU": 7, "GPU": 1, "memory": 26 << 30, "accelerator_type:L4": 1}),
        "h100": (0, 2, {"CPU": 180, "GPU": 8, "memory": 1800 << 30, "accelerator_type:H100": 1}),
    }
    groups = groups_of(service)
    settings = Settings(node_groups=json.loads(variables_of(groups["head"])["MUSTER_NODE_GROUPS"]))
    nodes = nodes_at_most(settings.node_groups)
    assert (len(nodes), sum(node.total.gpus for node in nodes), nodes[-1].accelerator_types) == (20, 24, ("H100",))
    assert nodes[-1].total.memory_bytes == pytest.approx(1800 << 30, abs=1)
    images = {name: group["template"]["spec"]["containers"][0]["image"][-4:] for name, group in groups.items()}
    assert images == {"head": "-cpu", "cpu": "-cpu", "gpu": "cuda", "h100": "cuda"}


def test_each_group_gets_its_own_devices_networks_variables_and_image(kubernetes):
    release = kubernetes.release()
    everywhere = [{"name": "NCCL_NET", "value": "Socket"}, {"name": "NCCL_DEBUG", "value": "INFO"}]
    small = {"rdmaDevices": {"vpc.amazonaws.com/efa": 1}}
    release.deploy("rdma", {"env": everywhere, "workerGroups": {"small-efa": small}})
    service = release.ray_service()
    groups = groups_of(service)
    names = ["cpu", "infiniband", "roce", "efa", "small-efa", "rocm"]
    admitted = kubernetes.create(*(pod_of(groups[name], release.namespace) for name in names), dry_run=True).stdout
    pods = {pod["metadata"]["name"]: pod for pod in map(json.loads, re.findall(r"^\{.*?^\}", admitted, re.M | re.S))}

    def seen(pod):
        [container] = pod["spec"]["containers"]
        return (
            container["image"].rpartition("-")[2],
            {
                name: count
                for name, count in container["resources"]["requests"].items()
                if name not in ("cpu", "memory")
            },
            [
                f"{each['name']}={each['value']}"
                for each in container["env"]
                if each["name"].startswith(("NCCL_", "FI_"))
            ],
            pod["metadata"]["annotations"].get("k8s.v1.cni.cncf.io/networks"),
        )

    gpus, debug = {"nvidia.com/gpu": "8"}, "NCCL_DEBUG=INFO"
    assert {name: seen(pod) for name, pod in pods.items()} == {
        "cpu": ("cpu", {}, ["NCCL_NET=Socket", debug], None),
        "infiniband": ("cuda", gpus | {"rdma/rdma_shared_device_a": "1"}, [debug, "NCCL_NET=IB"], None),
        "roce": (
            "cuda",
            gpus | {"nvidia.com/rail0": "1", "nvidia.com/rail1": "1"},
            [debug, "NCCL_NET=IB", "NCCL_SOCKET_IFNAME=eth0"],
            "network-operator/rail0,network-operator/rail1",
        ),
        "efa": (
            "efa",
            gpus | {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "5Gi"},
            [debug, "NCCL_NET=Libfabric"],
            None,
        ),
        "small-efa": (
            "efa",
            gpus | {"vpc.amazonaws.com/efa": "1"},
            ["NCCL_NET=Socket", debug, "FI_EFA_USE_HUGE_PAGE=0"],
            None,
        ),
        "rocm": ("rocm", {"amd.com/gpu": "8"}, ["NCCL_NET=Socket", debug], None),
    }
    assert pods["rocm"]["spec"]["securityContext"] == pods["cpu"]["spec"]["securityContext"] | {
        "supplementalGroups": [109]
    }

    cluster = {"metadata": {"name": "muster", "namespace": "default"}, "spec": service["spec"]["rayClusterConfig"]}
    types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    for name, accelerator in {"efa": "H100", "rocm": "AMD-Instinct-MI300X-OAM"}.items():
        assert types[name]["resources"] == {
            "CPU": 90,
            "GPU": 8,
            "memory": 900 << 30,
            f"accelerator_type:{accelerator}": 1,
        }


@pytest.mark.parametrize(
    ("settings", "tags"),
    [
        ("image.cudaTag=a,image.efaTag=b", ["a", "b", "a"]),
        ("image.cudaTag=a,image.efaTag=b,image.rocmTag=c", ["a", "b", "c"]),
    ],
)
def test_an_amd_group_takes_cuda_tag_unless_it_has_its_own(kubernetes, settings, tags):
    groups = groups_of(rendered(kubernetes, "rdma", "--set", settings)["RayService", "muster"])
    assert [container_of(groups[name])["image"].partition(":")[2] for name in ("roce", "efa", "rocm")] == tags


def test_a_group_may_be_root_with_ipc_lock_but_not_under_the_restricted_standard(kubernetes):
    context = {"runAsUser": 0, "runAsNonRoot": False, "capabilities": {"add": ["IPC_LOCK", "DAC_OVERRIDE"]}}
    setting = f"workerGroups.infiniband.securityContext={json.dumps(context)}"
    groups = groups_of(rendered(kubernetes, "rdma", "--set-json", setting)["RayService", "muster"])
    ours, default = (container_of(groups[name])["securityContext"] for name in ("infiniband", "roce"))
    assert default == {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    assert ours == default | context | {"capabilities": default["capabilities"] | context["capabilities"]}
    kubernetes.create(pod_of(groups["infiniband"], "default"), dry_run=True)
    refused = kubernetes.create(pod_of(groups["infiniband"], kubernetes.release().namespace), dry_run=True, check=False)
    assert re.search(r'violates PodSecurity "restricted.*IPC_LOCK', refused.stderr)


@pytest.mark.parametrize(
    ("name", "resources", "memlock"),
    [("head", [], 4096), ("api", ['{"muster_api":1}'], 4096), ("efa", ['{"accelerator_type:H100":1}'], 65536)],
)
def test_pid_1_reaps_orphans_and_passes_sigterm_to_ray(kubernetes, tmp_path, name, resources, memlock):
    as_container = [program("unshare"), "--map-user=1000", "--map-group=1000", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*as_container, "true"], check=False).returncode:
        missing("this user cannot make a PID namespace")
    group = groups_of(rendered(kubernetes, "rdma")["RayService", "muster"])[name]
    # KubeRay gives the Redis password as a variable for the shell to expand.
    command, variables = ray_container(group, {"block": None, "redis-password": "$REDIS_PASSWORD"})
    variables["REDIS_PASSWORD"] = "it's;secret"
    variables["PATH"] = f"{install_programs(tmp_path / 'bin', ORPHANING_RAY)}:{os.defpath}"
    command = [program("prlimit"), "--memlock=4096:65536", *as_container, *command]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as pod:
        try:
            started = json.loads(pod.stdout.readline())
            [pid_1] = psutil.Process(pod.pid).children()
            [orphan] = until(lambda: [child for child in pid_1.children() if child.name() == "sleep"], timeout=10)
            orphan.kill()
            until(lambda: not orphan.is_running(), timeout=10)  # which a zombie is
            pid_1.terminate()
            assert pod.wait(10) == 42
        finally:
            pod.kill()
        assert ("may lock only 64 KiB" in pod.stderr.read()) == (name == "efa")
    assert started["arguments"][:2] == ["start", "--block"]
    assert "--redis-password=it's;secret" in started["arguments"]
    assert [each.partition("=")[2] for each in started["arguments"] if each.startswith("--resources=")] == resources
    assert started["memlock"] == [memlock, 65536]


@pytest.mark.parametrize("change", ["maxReplicas=3", "tolerations[0].operator=Exists"])
def test_a_change_that_kuberay_overlooks_still_makes_a_new_cluster(kubernetes, change):
    before, after = (
        groups_of(rendered(kubernetes, "minimal", *flags)["RayService", "muster"])["cpu"]["template"]["metadata"]
        for flags in ([], ["--set", f"workerGroups.cpu.{change}"])
    )
    assert before != after


def test_nothing_is_exposed_until_it_is_asked_for_and_monitoring_needs_its_api(kubernetes):
    release = kubernetes.release()
    release.deploy("minimal")
    assert {key: each["spec"]["type"] for key, each in release.objects("services,ingresses").items()} == {
        ("Service", "muster"): "ClusterIP"
    }
    assert "PodMonitor" not in release.helm("get", "manifest", "muster").stdout

    kubernetes.add_prometheus_operator()
    release.deploy("everything")
    made = release.objects("ingresses,networkpolicies,podmonitors,prometheusrules,configmaps")
    assert made["Ingress", "muster"]["spec"]["tls"] == [{"hosts": ["muster.example.com"], "secretName": "muster-tls"}]
    assert json.loads(made["ConfigMap", "muster-grafana"]["data"]["muster.json"])["title"] == "Muster"
    assert all(rule.get("from") for rule in made["NetworkPolicy", "muster"]["spec"]["ingress"])
    [relabeling] = made["PodMonitor", "muster"]["spec"]["podMetricsEndpoints"][0]["relabelings"]
    rules = made["PrometheusRule", "muster"]["spec"]["groups"][0]["rules"]
    assert all(f'job="{relabeling["replacement"]}"' in rule["expr"] for rule in rules)


def test_the_ingress_routes_all_that_the_service_serves_but_its_metrics(kubernetes):
    [rule] = rendered(kubernetes, "everything")["Ingress", "muster"]["spec"]["rules"]

    def is_routed(path):
        """By the loosest reading that a controller has, in which only Exact is more than a prefix of the text."""
        rules = rule["http"]["paths"]
        return any(
            path == each["path"] if each["pathType"] == "Exact" else path.startswith(each["path"]) for each in rules
        )

    app = create_app(Deployment(Settings(), SecretStr(""), "", {}, None))
    pages = [route.path for router in PAGES for route in router.routes]
    served = [
        *app.openapi()["paths"],
        *pages,
        "/docs",
        "/docs/static/swagger-ui.css",
        app.openapi_url,
        "/metrics/",
        "//metrics",
    ]
    assert [path for path in served if not is_routed(path)] == ["/metrics", "/metrics/", "//metrics"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            "image.repository=,database.secret=,store.uri=",
            ["image.repository is", "database.secret is", "store.uri is"],
        ),
        ("store.region=", ["store.region is required"]),
        ("serviceAccount.name=1st", ["serviceAccount.name must start with a letter"]),
        ("ingress.enabled=true", ["ingress.host is required"]),
        ("workerGroups.cpu.minReplicas=11", ["workerGroups.cpu.minReplicas is above"]),
        ("workerGroups.cpu.maxReplicas=0", ["workerGroups needs a group"]),
        ("workerGroups.cpu.rdmaDevices.rdma/ib=1", ["workerGroups.cpu.gpus is required with its rdmaDevices"]),
        (r"workerDefaults.rdmaDevices.nvidia\.com/gpu=1", ["workerGroups.cpu.rdmaDevices names its gpuResource"]),
        (
            "workerDefaults.rdmaDevices.efa=1,workerDefaults.hugePagesMi=3,workerDefaults.networks[0]=a b",
            ["'efa'", "/hugePagesMi", "/networks/0"],
        ),
        ("workerDefaults.env[0].name=NCCL_IB_GID_INDEX,workerDefaults.env[0].value=3", ["/env/0/value"]),
        ("volumeMounts[0].name=data", ["volumeMounts names data"]),
        ("workerGroups.gpu.maxReplica=2,settings.lease=3", ["maxReplica", "lease"]),
        ("store.uri=/var/artifacts", ["/store/uri"]),
    ],
)
def test_a_mistake_in_the_values_is_named(kubernetes, settings, words):
    minimal = CHART / "ci/minimal-values.yaml"
    ran = kubernetes.run("helm", "template", CHART, "-f", minimal, "--set", settings, check=False)
    assert ran.returncode == 1
    assert [each for each in words if each not in ran.stderr] == []


def test_an_upgrade_that_reuses_values_without_the_device_keys_renders_the_same(kubernetes):
    keys = ["rdmaDevices", "networks", "hugePagesMi", "env", "podSecurityContext", "securityContext"]
    unset = ",".join(["image.efaTag=null", "image.rocmTag=null", *(f"workerDefaults.{key}=null" for key in keys)])
    without, usual = (rendered(kubernetes, "gpu", *flags)["RayService", "muster"] for flags in (["--set", unset], []))
    assert without == usual


def test_a_long_name_fits_kuberay_and_given_tokens_are_used(kubernetes):
    made = rendered(kubernetes, "minimal", "--set", "tokens.secret=mine", name="a" * 53)
    [service] = (each for (kind, _), each in made.items() if kind == "RayService")
    assert len(service["metadata"]["name"]) == 47
    assert service["spec"]["rayClusterConfig"]["authOptions"]["secretName"] == "mine"
    assert "Secret" not in [kind for kind, _ in made]


def test_the_chart_names_this_release_and_its_ray():
    project = tomllib.loads((CHART.parents[2] / "pyproject.toml").read_text())["project"]
    chart, values = (yaml.safe_load((CHART / name).read_text()) for name in ("Chart.yaml", "values.yaml"))
    assert (chart["appVersion"], values["image"]["rayVersion"]) == (project["version"], version("ray"))
