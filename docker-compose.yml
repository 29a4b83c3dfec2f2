# The service with its monitoring, on a CPU: docker compose up
# A variable without a value below is passed on from your shell or from .env, if it is set there.
name: checkengine

x-common: &common
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates

services:
  checkengine:
    <<: *common
    build:
      context: .
      dockerfile: docker/Dockerfile
    init: true
    ports: ["127.0.0.1:8000:8000"]
    environment:
      # Whose prompts and replies the event log keeps:
      #   none            no one's; events hold only scores
      #   flagged         flagged replies, so that they can be reviewed
      #   sample          a random share, CHECKENGINE_SAMPLE_RATE, to recalibrate on
      #   flagged,sample  both
      #   all             everyone's
      CHECKENGINE_STORE_TEXT: ${CHECKENGINE_STORE_TEXT:-none}
      CHECKENGINE_SAMPLE_RATE:
      CHECKENGINE_RETENTION_DAYS:
      CHECKENGINE_RETENTION_EVENTS:
      CHECKENGINE_REDIS_URL: redis://redis:6379
      CHECKENGINE_RATE_LIMIT:
      CHECKENGINE_MODEL:
      CHECKENGINE_BUNDLE:
      CHECKENGINE_SERVED_MODEL_NAME:
      CHECKENGINE_ON_FLAG:
      CHECKENGINE_BLOCKED_NOTICE:
      CHECKENGINE_API_KEY:
      CHECKENGINE_NAMED_KEY:
      CHECKENGINE_OPERATOR_KEY:
      # Safe only while the port above is on loopback. Delete this line before you widen it.
      CHECKENGINE_ALLOW_NO_KEY: "1"
      CHECKENGINE_ALLOWED_HOSTS: ${CHECKENGINE_ALLOWED_HOSTS:-checkengine}
      HF_TOKEN:
    volumes:
      - models:/models
      - data:/data
    networks: [default, events]
    depends_on: [redis]
    stop_grace_period: 45s # longer than the service takes to drain

  redis:
    <<: *common
    image: redis:7.4.5-alpine
    user: redis
    # In a shared node, a deleted entry's text stays in memory and on disk while its neighbours live.
    command: [redis-server, --appendonly, "yes", --stream-node-max-entries, "1"]
    volumes:
      - redis:/data
    networks: [events]
    healthcheck:
      test: [CMD, redis-cli, ping]

  prometheus:
    <<: *common
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.external-url=http://localhost:9090
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *common
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./docker/alertmanager:/etc/alertmanager:ro
      - alertmanager:/alertmanager
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]

  grafana:
    <<: *common
    image: grafana/grafana:12.3.3
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Read-only and without accounts, so there is no password. Metrics hold no user text.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/checkengine.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true" # or it downloads unpinned plug-ins as it starts
    volumes:
      # One by one: Grafana logs an error for each of the image's other folders that a mount hides.
      - ./docker/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./docker/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

networks:
  events: # Redis may hold users' text, so only the service can reach it
    internal: true

volumes:
  models:
  data:
  redis:
  prometheus:
  alertmanager:
  grafana:
