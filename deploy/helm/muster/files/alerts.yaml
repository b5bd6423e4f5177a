# Every replica reports the same figures, so each rule takes their maximum and never their sum.
groups:
  - name: muster
    rules:
      - alert: MusterIsDown
        expr: absent(muster_queue_depth{job="muster"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Muster's API answers, or none reaches the database.
      - alert: MusterHasNoScheduler
        expr: max by (job) (muster_schedulers{job="muster", role="active"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs are accepted, but nothing starts them. Look at the head pod.
      - alert: MusterQueueIsSlow
        expr: max by (job) (muster_queue_oldest_seconds{job="muster"}) > 3600
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A job has waited for over an hour. `muster show` says why.
      - alert: MusterLosesWorkers
        expr: sum by (job) (max by (job, kind) (increase(muster_attempts_requeued_total{job="muster", cause="lost"}[30m]))) > 5
        labels: {severity: warning}
        annotations:
          summary: Over five attempts in half an hour lost a process or a node.
      - alert: MusterFailsJobs
        expr: sum by (job, code) (max by (job, kind, code) (increase(muster_jobs_failed_total{job="muster", code=~"internal|storage"}[30m]))) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs fail with `{{ $labels.code }}`, which is not their owners' fault.
      - alert: MusterHoldsGpusIdle
        expr: max by (job) (min_over_time(muster_gpus{job="muster", use="warm"}[1h])) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Warm gangs have held GPUs idle for hours. Consider a lower `warm_idle_s`.
