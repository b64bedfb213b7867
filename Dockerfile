FROM python:3.12-slim

# PyPI's Linux torch carries several GB of CUDA, and periop needs only the CPU build.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv && uv pip install --system --no-cache --torch-backend cpu torch

COPY . /src
RUN uv pip install --system --no-cache /src && rm -rf /src && useradd --uid 10001 --create-home periop

USER periop
WORKDIR /home/periop
ENTRYPOINT ["periop"]
