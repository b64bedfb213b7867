# Kafka, PostgreSQL, the workers, the board and a simulated theatre suite. See docs/install.md.
name: periop

x-periop: &periop
  build: .
  image: periop
  init: true
  cap_drop: [ALL]

x-kafka: &kafka
  PERIOP_BROKER: kafka:19092

x-archive: &archive
  PERIOP_DATABASE: postgresql://periop@postgres/periop
  PGPASSWORD: ${POSTGRES_PASSWORD:?put a secret in .env, as docs/install.md shows}

services:
  kafka:
    image: apache/kafka:4.1.1
    user: appuser
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-cluster.sh, cluster-id, --bootstrap-server, "kafka:19092"]
      interval: 10s
      timeout: 20s
      retries: 12

  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    environment:
      POSTGRES_USER: periop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put a secret in .env, as docs/install.md shows}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, periop]
      interval: 5s
      retries: 12

  topics:
    <<: *periop
    command: [topics, create]
    environment: *kafka
    depends_on:
      kafka: {condition: service_healthy}

  # Scale it with: docker compose up --scale worker=3
  worker:
    <<: *periop
    command: [run, --model, "shipped:pain", --model, "shipped:death-30d"]
    restart: unless-stopped
    stop_grace_period: 60s
    environment:
      <<: [*kafka, *archive]
      PERIOP_PSEUDONYM_KEY: ${PERIOP_PSEUDONYM_KEY:?put a secret in .env, as docs/install.md shows}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/ready')"]
      interval: 10s
      start_period: 60s
    depends_on: &ready
      topics: {condition: service_completed_successfully}
      postgres: {condition: service_healthy}

  board:
    <<: *periop
    command: [board, --host, 0.0.0.0]
    restart: unless-stopped
    ports: ["127.0.0.1:8080:8080"]
    environment:
      <<: [*kafka, *archive]
      PERIOP_BOARD_PASSWORD: ${PERIOP_BOARD_PASSWORD:?put a secret in .env, as docs/install.md shows}
    depends_on: *ready

  simulator:
    <<: *periop
    command: [simulate, --operations, "40"]
    environment: *kafka
    depends_on: *ready

volumes:
  kafka:
  postgres:
