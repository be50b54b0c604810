# cp .env.example .env && docker compose up --build
services:
  llm-worker:
    build: .
    platform: linux/amd64
    command: serve
    env_file: .env
    environment:
      BASE_PATH: /runpod-volume
    ports:
      - "127.0.0.1:8080:8080"
    volumes:
      - cache:/runpod-volume
    shm_size: 2gb
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
