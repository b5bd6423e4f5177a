# Muster on one machine, with PostgreSQL and an S3 server. docs/deploy.md has the steps.
name: muster

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: muster
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in deploy/.env}

services:
  muster:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: ${IMAGE_TARGET:-cpu}
    # With IMAGE_TARGET=cuda, add `gpus: all`.
    hostname: muster  # a fixed name lets a new container resume the old one's jobs at once
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_DEFAULT_REGION: us-east-1
      MUSTER_TOKEN: ${MUSTER_TOKEN:?set it in deploy/.env}
      MUSTER_DATABASE: postgresql://muster:${DATABASE_PASSWORD:?set it in deploy/.env}@database/muster
      MUSTER_STORE: s3://muster
      MUSTER_PUBLIC_STORE_URL: http://127.0.0.1:8333
      MUSTER_DASHBOARD_HOST: 0.0.0.0
      MUSTER_DASHBOARD_URL: http://127.0.0.1:8265
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8265:8265"]
    volumes: ["home:/var/lib/muster", "models:/cache"]
    shm_size: 4gb
    stop_grace_period: 1m
    restart: unless-stopped
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/readyz"]
      interval: 10s
      start_period: 2m
    depends_on:
      database: {condition: service_healthy}
      s3: {condition: service_healthy}

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: muster
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD}
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, muster]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    command: [mini, -dir=/data, -ip=127.0.0.1, -ip.bind=0.0.0.0, -admin.ui=false, -webdav=false]
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]
    restart: unless-stopped
    healthcheck:
      # The first check makes the bucket, and the next finds it.
      test:
        - CMD-SHELL
        - >-
          wget -qO- http://127.0.0.1:8333/healthz && wget -qO /dev/null http://127.0.0.1:8888/buckets/muster/
          || { echo 's3.bucket.create -name muster' | weed shell; exit 1; }
      interval: 1m
      start_period: 1m
      start_interval: 2s

volumes:
  database:
  home:
  models:
  s3:
