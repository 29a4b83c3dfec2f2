# The CPU image. From the repository's root: docker build -f docker/Dockerfile -t checkengine .
FROM python:3.14.8-slim-trixie

# PyPI's torch for Linux brings gigabytes of CUDA libraries, so the CPU build goes in first.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch

COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

# A new named volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home checkengine && install -d -o checkengine /models /data
USER 10001
WORKDIR /data
VOLUME /models /data
ENV HF_HOME=/models \
    CHECKENGINE_EVENT_LOG=/data/events.db \
    CHECKENGINE_HOST=0.0.0.0

EXPOSE 8000
HEALTHCHECK --start-period=30m --timeout=10s CMD ["python3", "/src/docker/healthcheck.py"]
CMD ["checkengine", "serve"]
