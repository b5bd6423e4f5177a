"""What the chart installs, run as Ray clusters with a process for each pod, on one PostgreSQL and one MinIO.

Each test names the stage of an installation's life that it starts from. The tests run by stage, so one install serves
them all. A test that finds the installation past its stage installs again.
"""

import json
import re
import signal
import time
from collections import Counter
from contextlib import ExitStack, closing

import httpx
import pytest
import yaml
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.jobs import ENDLESS, QUICK, HeldJob, running, waits_because
from tests.support.kuberay import PodCluster
from tests.support.kubernetes import CHART, api_server
from tests.support.metrics import samples_in
from tests.support.needs import program
from tests.support.ports import free_port
from tests.support.servers import Postgres, Proxy
from tests.support.servers import running as running_server
from tests.support.service import is_alive, titled
from tests.support.waiting import until

WITHOUT_WORKERS, WITH_A_WORKER, IN_AN_OUTAGE, BEFORE_THE_UPGRADE, UPGRADED, BEFORE_THE_DELETION, DELETED = range(7)


class Clusters(ExitStack):
    """The Ray cluster of an install (`old`), and that of its upgrade (`new`)."""

    def __init__(self, postgres, minio):
        super().__init__()
        self._postgres, self._minio = postgres, minio
        self.stage = DELETED

    def reach(self, stage):
        if self.stage > stage:
            self._install()
        if self.stage < WITH_A_WORKER <= stage:
            self.add_worker()
        if self.stage < UPGRADED <= stage:
            self.start_new().serving()
            until(lambda: self.times_superseded())
        return self

    def add_worker(self):
        self.stage = WITH_A_WORKER
        self.old.add_worker("cpu")

    def start_new(self):
        self.stage = UPGRADED
        return self.enter_context(self.new)

    def delete_new_head(self):
        self.stage = DELETED
        self.new.run_pre_stop("head")

    def times_superseded(self):
        return self.old.output("head").count("A newer cluster has come")

    def _install(self):
        self.close()
        endpoint, key, secret, region = self._minio.environment.values()
        values = {
            "store": {"uri": f"s3://{self._minio.new_bucket()}/jobs", "endpoint": endpoint, "region": region},
            "settings": {"lease_s": 8, "allow_networks": ["127.0.0.1/32"]},
            "workerGroups": {"cpu": {"cpus": 2, "maxReplicas": 1}},
        }
        installed = {"api": {"ownPods": False}}
        upgraded = {"api": {"replicas": 1}, "upgrade": {"drainSeconds": 1}, "workerDefaults": {"minReplicas": 1}}
        made, database = [], self._postgres.new_database()
        self.olds_database_proxy = self.enter_context(closing(Proxy(self._postgres.port)))
        self.database_proxy = self.enter_context(closing(Proxy(self._postgres.port)))
        with api_server() as kubernetes:
            release = kubernetes.release()
            release.add_secret("muster-database", url=Postgres(self.olds_database_proxy.port).url(database))
            release.add_secret("by-proxy", url=Postgres(self.database_proxy.port).url(database))
            release.add_secret("muster-s3", AWS_ACCESS_KEY_ID=key, AWS_SECRET_ACCESS_KEY=secret)
            for changes in (installed, upgraded | {"database": {"secret": "by-proxy"}}):
                port = free_port()
                release.deploy("minimal", values | changes | {"dashboard": {"url": f"http://127.0.0.1:{port}"}})
                made.append(PodCluster(release, port))
            [self.helm_test] = yaml.safe_load(release.helm("get", "hooks", "muster").stdout)["spec"]["containers"]
        self.old, self.new = made
        self.enter_context(self.old).serving()
        self.stage = WITHOUT_WORKERS


@pytest.fixture(scope="module")
def _clusters(postgres, minio):
    with Clusters(postgres, minio) as clusters:
        yield clusters


@pytest.fixture
def clusters(_clusters, request):
    return _clusters.reach(*request.node.get_closest_marker("stage").args)


@pytest.fixture
def old(clusters):
    return clusters.old


def metrics_of(cluster):
    return samples_in(httpx.get(f"{cluster.url}/metrics", timeout=60).text)


def listed(cluster, what):
    return cluster.dashboard.get(f"/api/v0/{what}?detail=1&limit=10000").json()["data"]["result"]["result"]


@pytest.mark.stage(WITHOUT_WORKERS)
def test_a_job_is_sized_for_workers_that_do_not_exist_yet_and_helm_test_passes(old, clusters):
    job, greedy = old.client.netcheck(**QUICK), old.client.netcheck(workers=3)
    waits_because(job, "waiting for the autoscaler to add nodes for 2 x (1 CPU)")
    waits_because(greedy, "cannot fit on this cluster at its largest")
    greedy.cancel()
    until(lambda: [group for group in listed(old, "placement_groups") if group["state"] == "PENDING"])
    clusters.add_worker()
    assert job.wait(120).result.correct
    assert job.artifacts()[0].uri.startswith("s3://")

    ran = old.run_in(clusters.helm_test, MUSTER_URL=old.url)
    assert (ran.returncode, "succeeded" in ran.stdout) == (0, True), ran.stderr
    assert f"dashboard  {old.client.jobs()[0].info.dashboard_url}" in ran.stdout


@pytest.mark.stage(WITH_A_WORKER)
def test_the_dashboard_finds_a_job_on_a_warm_gang_and_shows_its_own_log(old, site):
    first = old.client.netcheck(**QUICK).wait(120)
    url = site.add("a", b"one")
    earlier, job = (
        old.client.download(urls=[url, "bad"], max_failure_rate=1, name=name).wait(120) for name in ("a", "<b>cats")
    )
    assert job.info.gang == first.info.gang
    assert re.fullmatch(r"gang-\w{8}", first.info.gang)  # It has nothing of the job that it was made for.

    def tasks():
        found = [task for task in listed(old, "tasks") if job.id in task["name"] and task["state"] == "FINISHED"]
        return len(found) == 4 and sorted(found, key=lambda task: task["name"])

    task, *_ = until(tasks)
    assert task["name"] == f"download {job.id} (<b>cats) rank 0 on {job.info.gang}"
    [actor] = (each for each in listed(old, "actors") if each["actor_id"] == task["actor_id"])
    [group] = (each for each in listed(old, "placement_groups") if each["name"] == job.info.gang)
    assert (actor["name"][:-3], actor["placement_group_id"]) == (job.info.gang, group["placement_group_id"])
    [scheduler] = (each for each in listed(old, "actors") if each["class_name"].endswith("Scheduler"))
    ours = {actor["actor_id"], scheduler["actor_id"]}
    calls = {each["name"] for each in listed(old, "tasks") if each["type"] == "ACTOR_TASK" and each["actor_id"] in ours}
    assert task["name"] in calls
    assert [name for name in calls if not name.endswith(job.info.gang)] == []  # such as heartbeats and long polls

    query = {"task_id": task["task_id"], "suffix": "err"}  # the rank itself reports where its share of the log lies
    log = until(lambda: "Unit 0 done" in (text := old.dashboard.get("/api/v0/logs/file", params=query).text) and text)
    records = list(map(json.loads, log.splitlines()))
    assert {(each["job_id"], each["rank"]) for each in records} == {(job.id, 0)}
    assert [f"[rank 0] {each['message']}" for each in records] == job.logs(rank=0).splitlines()

    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 1100})
        page.goto(old.client.sign_in_link(job))
        page.get_by_role("link", name="Ray dashboard").click()
        page.get_by_label("Authentication Token", exact=True).fill(old.ray_token)
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_text(task["name"]).first).to_be_visible()
        expect(page.get_by_text("Unit 0 done").first).to_be_visible()
        assert earlier.id not in page.inner_text("body")
        page.goto(job.info.dashboard_url.partition("/tasks")[0])
        for table in ("Task Table", "Placement Group Table"):
            page.get_by_text(table).click()
        page.get_by_role("combobox", name="Name", exact=True).first.fill(job.id)
        expect(page.get_by_role("cell", name=earlier.id)).to_have_count(0)
        for name in (task["name"], job.info.gang):
            expect(page.get_by_role("cell", name=name, exact=True)).to_be_visible()


@pytest.mark.stage(WITH_A_WORKER)
def test_the_pods_output_is_json_with_the_jobs_id(old):
    job = old.client.download(urls=["bad"], max_failure_rate=1).wait(120)
    until(lambda: old.output("head").count(job.id) == 3)
    records = [json.loads(line) for line in old.output("head").splitlines() if job.id in line]
    assert sorted(each["message"].split()[0] for each in records) == ["Accepted,", "Starting", "Succeeded"]
    assert {(each["job_id"], each["kind"], each["owner"]) for each in records} == {(job.id, "download", "admin")}


@pytest.mark.stage(WITH_A_WORKER)
def test_every_replica_gives_the_same_metrics_and_grafanas_queries_find_them(old, site, tmp_path):
    old.client.netcheck(**QUICK).wait(120)
    old.client.download(urls=[site.add("a", b"one"), "bad"], max_failure_rate=1).wait(120)
    until(lambda: metrics_of(old)["muster_cpus", "warm"] == 2)
    assert len(titled(old.processes(), "ray::ServeReplica")) == 2
    seen, *others = (metrics_of(old) for _ in range(12))
    assert others == [seen] * 11
    first, *later = (job for job in reversed(old.client.jobs()) if job.info.gang)  # all of them ran on one gang
    attempts = Counter([("cold", first.kind), *(("warm", job.kind) for job in later)])
    assert {key[1:]: count for key, count in seen.items() if key[0] == "muster_attempts_total" and count} == attempts
    downloads = old.client.jobs(kind="download")
    assert seen["muster_jobs_ended_total", "download", "succeeded"] == len(downloads)
    assert seen[("muster_downloaded_bytes_total",)] == sum(job.result.bytes for job in downloads) >= 3

    scrape = {"job_name": "muster", "static_configs": [{"targets": [old.url.removeprefix("http://")]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "config").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]
    prometheus = httpx.Client(base_url=f"http://{address}", transport=httpx.HTTPTransport(retries=8))

    def answer(query):
        query = re.sub(r"\$__\w+", "1m", query.replace("$job", "muster"))
        reply = prometheus.get("/api/v1/query", params={"query": query})
        assert reply.status_code in (200, 503), reply.text
        return reply.is_success and reply.json()["data"]["result"]

    panels = json.loads((CHART / "files/grafana.json").read_text())["panels"]
    alerts = (CHART / "files/alerts.yaml").read_text()
    with running_server([program("prometheus"), *flags], lambda: answer("rate(muster_artifact_bytes_total[1m])")):
        assert [each["expr"] for panel in panels for each in panel["targets"] if not answer(each["expr"])] == []
        assert [each for each in re.findall(r"muster_\w+\{.*?\}", alerts) if not answer(each)] == []
        assert [rule["alert"] for rule in yaml.safe_load(alerts)["groups"][0]["rules"] if answer(rule["expr"])] == []


@pytest.mark.stage(IN_AN_OUTAGE)
def test_no_probe_fails_and_no_replica_is_replaced_while_the_api_is_not_ready(old, clusters):
    def readiness():
        return httpx.get(f"{old.url}/readyz", timeout=60).status_code

    replicas = set(titled(old.processes(), "ray::ServeReplica"))
    with clusters.olds_database_proxy.outage():
        end = time.monotonic() + 4  # Serve replaces a replica after three failed checks, a second apart
        assert readiness() == 503
        assert old.failing_probes() == []
        time.sleep(max(0, end - time.monotonic()))
        assert old.failing_probes() == []
    until(lambda: readiness() == 200)
    assert (len(replicas), set(titled(old.processes(), "ray::ServeReplica"))) == (2, replicas)


@pytest.mark.stage(BEFORE_THE_UPGRADE)
def test_an_upgrade_gets_no_request_until_it_works_and_takes_every_job_over_at_no_cost(old, clusters, tmp_path):
    held = HeldJob(old.client, tmp_path, workers=1, cpus_per_worker=2, max_attempts=1)
    [old_rank] = held.wait_until_held().ranks
    queued = old.client.netcheck(**QUICK, workers=1, cpus_per_worker=2)
    with clusters.database_proxy.outage():
        new = clusters.start_new()
        until(lambda: clusters.database_proxy.refused and new.proxy_health(new.url), timeout=180)
        until(lambda: new.proxy_health(new.head_url) == 200)  # which is why the Service leaves the head out
        assert (new.proxy_health(new.url), is_alive(old_rank.pid)) == (503, True)
    assert new.serving().proxy_health(new.url) == 200
    until(lambda: "Unit 2 reused" in held.job.logs())
    assert not is_alive(old_rank.pid)
    assert "attempt 1 ended. A newer cluster takes over" in held.job.logs()
    later = old.client.netcheck(**QUICK, workers=1)
    waits_because(later, "waiting for running jobs")
    assert old.client.cluster().free.cpus == 2  # there is room, and it is not used
    later.cancel()
    assert [metrics_of(each)["muster_schedulers", "superseded"] for each in (old, new)] == [1, 1]
    held.release()
    held.assert_finished_once()
    assert (held.job.attempt, queued.wait(120).attempt) == (2, 1)
    assert all(job.info.dashboard_url.startswith(str(new.dashboard.base_url)) for job in (held.job, queued))


@pytest.mark.stage(UPGRADED)
def test_the_old_cluster_steps_in_for_a_frozen_new_one_which_then_cannot_publish(old, clusters, tmp_path):
    new, times_superseded = clusters.new, clusters.times_superseded()
    held = HeldJob(old.client, tmp_path, workers=1)
    [stale_rank] = held.wait_until_held().ranks
    # A live replica would replace the scheduler, and a live controller the replica.
    frozen = [
        each
        for name in ("ServeController", "ServeReplica", "Scheduler")
        for each in titled(new.processes(), f"ray::{name}")
    ]
    assert len(frozen) == 3
    for process in frozen:
        process.send_signal(signal.SIGSTOP)
    try:
        until(lambda: held.job.refresh().attempt == 2)
        held.release()  # now both attempts finish the work
        published = held.job.wait().info, held.job.artifacts(), held.job.logs()
    finally:
        for process in reversed(frozen):
            process.send_signal(signal.SIGCONT)
    until(lambda: not is_alive(stale_rank.pid) and new.client.cluster().used.cpus == 0)
    assert (held.job.refresh().info, held.job.artifacts(), held.job.logs()) == published
    assert held.job.result.metrics["accuracy"] == 86 / 96
    assert all("/attempts/2/" in artifact.uri for artifact in held.job.artifacts())
    until(lambda: clusters.times_superseded() > times_superseded)


@pytest.mark.stage(BEFORE_THE_DELETION)
def test_a_head_that_is_deleted_first_requeues_its_jobs(clusters):
    job = running(clusters.new.client.netcheck(**ENDLESS, workers=1, max_attempts=1))
    clusters.delete_new_head()
    assert "attempt 1 ended. The service is stopping" in job.logs()
    until(lambda: job.refresh().attempt == 2)
