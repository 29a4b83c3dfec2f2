# vLLM on NVIDIA GPUs: docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  checkengine:
    image: checkengine-gpu # a name of its own, or Compose would reuse the CPU image
    pull_policy: build
    build:
      dockerfile: docker/Dockerfile.gpu
    command: [sh, /src/docker/train-and-serve.sh, --tensor-parallel-size, "${NUM_GPUS:-1}"]
    environment:
      CHECKENGINE_MODEL: ${CHECKENGINE_MODEL:-Qwen/Qwen2.5-7B-Instruct}
    shm_size: 8gb # vLLM's workers talk through shared memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
