# MODEL=Qwen/Qwen3-8B docker compose up
# The keeper has a container of its own, so copies in RAM outlive the engine's.
name: pendra

x-pendra: &pendra
  image: pendra-vllm
  pull_policy: build
  build:
    context: ../..
    dockerfile: examples/deploy/Dockerfile
  restart: unless-stopped

services:
  keeper:
    <<: *pendra
    entrypoint: [pendra-vllm, keeper]
    # The RAM tier is a share of this limit.
    mem_limit: 64g
    memswap_limit: 64g
    environment:
      PENDRA_KV_RAM: 85%
    volumes:
      - pendra:/var/lib/pendra
    # It finishes its disk writes, for up to a minute.
    stop_grace_period: 70s

  vllm:
    <<: *pendra
    command: ["${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    depends_on: [keeper]
    environment:
      PENDRA_KV_KEEPER: external
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - pendra:/var/lib/pendra
      - models:/root/.cache/huggingface
    shm_size: 4g
    # It saves what only its pool holds, for up to 20 seconds.
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  pendra:
  models:
