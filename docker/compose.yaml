# Set POSTGRES_PASSWORD and S3_SECRET in docker/.env, then see docs/deploying.md.
name: prunery

x-settings: &settings
  PRUNERY_DATABASE_URL: postgresql://prunery:${POSTGRES_PASSWORD:?set it to letters and digits}@postgres/prunery
  PRUNERY_STORAGE_URL: s3://prunery
  PRUNERY_STORAGE_OPTIONS: '{"endpoint_url": "http://store:8333", "key": "prunery", "secret": "${S3_SECRET:?set it to letters and digits}"}'

x-prunery: &prunery
  image: prunery:cpu
  pull_policy: build
  build: { context: .., dockerfile: docker/Dockerfile, target: cpu }
  init: true
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    postgres: { condition: service_healthy }
    store: { condition: service_healthy }

x-worker: &worker
  <<: *prunery
  # The lock that keeps a host's other workers still during a timing is a file in the temporary folder.
  environment:
    <<: *settings
    TMPDIR: /shared-tmp
    PRUNERY_HUB_TOKEN: ${PRUNERY_HUB_TOKEN:-}
  volumes: [shared-tmp:/shared-tmp]

services:
  api:
    <<: *prunery
    command: [serve, --host, 0.0.0.0, --workers, "0"]
    environment: *settings
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]

  worker:
    <<: *worker
    command: [worker]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    image: prunery:cuda
    build: { context: .., dockerfile: docker/Dockerfile, target: cuda }
    # Each replica takes a card that no other holds, through a lock in the shared temporary folder.
    command: [worker, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  postgres:
    image: postgres:15
    command: [postgres, -c, max_connections=300]
    restart: unless-stopped
    environment:
      POSTGRES_USER: prunery
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: [database:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=prunery]
      interval: 5s
      retries: 20

  store:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for credentials, so only it leaves the container.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.config=/etc/s3.json
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    restart: unless-stopped
    configs: [{ source: s3, target: /etc/s3.json }]
    volumes: [objects:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      retries: 20

configs:
  s3:
    content: |
      {"identities": [{"name": "prunery", "actions": ["Admin"],
                       "credentials": [{"accessKey": "prunery", "secretKey": "${S3_SECRET}"}]}]}

volumes:
  database:
  objects:
  shared-tmp:
