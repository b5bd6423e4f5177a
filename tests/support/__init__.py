"""Real servers, ranks and services for the tests and benchmarks. All of them stay on loopback."""

import os

os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "MINIO_UPDATE": "off",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # a cluster from `ray start` reports even when told not to
}
for name in [name for name in os.environ if name.startswith("MUSTER_")]:
    del os.environ[name]
