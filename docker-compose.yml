name: llama-gateway

x-gateway: &gateway
  restart: unless-stopped
  init: true
  # Time to finish requests and to save the warm cache.
  stop_grace_period: 90s
  # The warm cache keeps up to `--cache-ram` here. Only what it uses is taken from the RAM.
  shm_size: 9gb
  ports:
    - 127.0.0.1:8080:8080
  volumes:
    - models:/models
    - state:/state
    - ./config:/config:ro
  ulimits:
    memlock: -1

x-environment: &environment
  LLAMA_GATEWAY_API_KEYS: ${LLAMA_GATEWAY_API_KEY:?copy .env.example to .env and set a key}
  HF_TOKEN: ${HF_TOKEN:-}

services:
  gateway:
    <<: *gateway
    profiles: [gpu]
    build: .
    environment:
      <<: *environment
      LLAMA_GATEWAY_CONFIG: ${GPU_CONFIG:-qwen3.6-12gb}
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  gateway-cpu:
    <<: *gateway
    profiles: [cpu]
    build:
      context: .
      args:
        ENGINE_TAG: server
    environment:
      <<: *environment
      LLAMA_GATEWAY_CONFIG: ${CPU_CONFIG:-starter}
    networks:
      default:
        aliases: [gateway]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    secrets: [gateway_key]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${LLAMA_GATEWAY_API_KEY}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

secrets:
  gateway_key:
    environment: LLAMA_GATEWAY_API_KEY

volumes:
  models:
  state:
  prometheus:
  grafana:
