# Required: image.repository, database.secret, store.uri and, on Amazon's S3, store.region.
# docs/deploy.md has the steps, and ci/ has examples.

image:
  # Where you pushed the images from deploy/Dockerfile.
  repository: ""
  # By default, the chart's appVersion with -cpu, -cuda, -efa and -rocm. Pods without GPUs use the first.
  tag: ""
  cudaTag: ""
  # For groups with vpc.amazonaws.com/efa among their rdmaDevices.
  efaTag: ""
  # For groups whose gpuResource is AMD's. Without it they take cudaTag, if that is given.
  rocmTag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
  # The version of Ray in those images.
  rayVersion: 2.61.0

database:
  # A Secret with a postgresql:// URL under this key.
  secret: ""
  key: url

store:
  # s3://bucket/prefix
  uri: ""
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, pods use their service account's identity.
  secret: ""
  region: ""
  # For a server other than Amazon's, and how clients reach it if that differs.
  endpoint: ""
  publicUrl: ""

serviceAccount:
  create: true
  name: ""
  # For example, eks.amazonaws.com/role-arn.
  annotations: {}

tokens:
  # A Secret with admin_token (Muster's) and auth_token (Ray's). Without one, both are generated once and kept.
  # Tools that only render the chart, as Argo CD does, need one.
  secret: ""

mlflow:
  # A tracking server that gets each ended job.
  uri: ""
  # A Secret with its bearer token under the key `token`, if it needs one.
  secret: ""

# Any MUSTER_* setting from docs/configuration.md that the chart does not set itself, such as `warm_idle_s: 600`.
settings: {}

# The head runs Ray's own services and Muster's scheduler, and no jobs.
head:
  cpus: 2
  memoryGi: 8
  nodeSelector: {}
  tolerations: []
  affinity: {}

api:
  replicas: 2
  # Each replica gets a pod of its own. With Redis, such pods serve on while the head restarts.
  # With false they run on the head, and in an upgrade some requests hang until the new head has a replica.
  ownPods: true
  cpus: 1
  memoryGi: 3

# Each group starts from workerDefaults. One with maxReplicas 0 is left out.
workerGroups:
  cpu:
    maxReplicas: 10
  gpu:
    maxReplicas: 0
    gpus: 1
    sharedMemoryGi: 8
    tolerations:
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

workerDefaults:
  minReplicas: 0
  maxReplicas: 10
  cpus: 7
  memoryGi: 26
  gpus: 0
  # For ROCm, amd.com/gpu.
  gpuResource: nvidia.com/gpu
  # As Ray names it, such as A100. Jobs that ask for one can start the group from zero only if it is given here.
  acceleratorType: ""
  # The size of /dev/shm, which NCCL and data loaders use. What is in use counts against memoryGi.
  sharedMemoryGi: 2
  # Each pod's InfiniBand, RoCE or EFA devices, by their device plugin's name: such as `rdma/rdma_shared_device_a: 1`
  # or `vpc.amazonaws.com/efa: 32`. The nodes' container runtime must have no memlock limit (LimitMEMLOCK=infinity).
  rdmaDevices: {}
  # Secondary networks for Multus to attach, as NAME or NAMESPACE/NAME. RoCE and SR-IOV need one for each device.
  networks: []
  # Huge pages of 2 MiB, in MiB, besides memoryGi. EFA keeps its buffers there. With 0 it is told to do without.
  hugePagesMi: 0
  # Variables such as NCCL_IB_HCA. Each replaces one of the same name in the chart's `env`.
  env: []
  # These are merged over the chart's two of the same names. ROCm needs the nodes' render group in supplementalGroups.
  podSecurityContext: {}
  # IPC_LOCK lifts the memlock limit only for root, and the `restricted` and `baseline` standards both forbid it.
  securityContext: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

autoscaler:
  # How long a worker stays once its last warm gang has gone.
  idleSeconds: 60

# Where workers keep models from the hubs. By default each pod has its own, and loses it when it goes.
modelCache:
  existingClaim: ""
  # Makes a ReadWriteMany claim, such as 200Gi.
  size: ""
  storageClass: ""

upgrade:
  # How long the old cluster's jobs may go on once the new one is up. Then they are requeued, and resume there.
  drainSeconds: 120

# Lets Ray's own state outlive the head. Jobs do not need it: they are in PostgreSQL.
redis:
  # HOST:PORT
  address: ""
  # A Secret with the password under this key.
  secret: ""
  key: password

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# The ingress routes the API and the jobs page, and not /metrics.
ingress:
  enabled: false
  host: ""
  className: ""
  # A Secret with the certificate. Tokens would travel in the clear without it.
  tlsSecret: ""
  annotations: {}

# Whoever has Ray's token can run any code through the dashboard, so by default only a port-forward reaches it.
dashboard:
  # The URL that jobs link to. By default it is the ingress's host, or else the port-forward that the notes show.
  url: ""
  ingress:
    enabled: false
    host: ""
    className: ""
    tlsSecret: ""
    annotations: {}

# Closes every port to other pods, but for these lists of NetworkPolicy peers.
networkPolicy:
  enabled: false
  # Empty means anybody. Prometheus and the ingress controller must be among them.
  apiFrom: []
  # Empty means nobody.
  dashboardFrom: []
  operatorFrom:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/component: kuberay-operator}

monitoring:
  # These two are made only where the cluster has the Prometheus operator's API.
  podMonitor: true
  alerts: true
  # The labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  grafanaDashboard: false

# These apply to every Ray pod. Jobs can read these variables and volumes.
env: []
volumes: []
volumeMounts: []
podLabels: {}
podAnnotations:
  cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
priorityClassName: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
