# vLLM's own server with the plug-in, on NVIDIA GPUs with driver R580 or later:
# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
services:
  checkengine:
    image: checkengine-gpu # a name of its own, or Compose would reuse the CPU image
    pull_policy: build
    build:
      dockerfile: docker/Dockerfile.gpu
    # The flags of vLLM's server. The default's parser suits Qwen2.5's tool calls.
    command: >-
      sh /src/docker/train-and-serve.sh
      ${VLLM_SERVE_ARGS---enable-auto-tool-choice --tool-call-parser hermes}
    environment:
      # The flags of vLLM's engine, which training takes too.
      CHECKENGINE_VLLM_ARGS: --tensor-parallel-size ${NUM_GPUS:-1} ${CHECKENGINE_VLLM_ARGS:-}
    shm_size: 8gb # vLLM's workers talk through shared memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
