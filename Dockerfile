# docker build --build-arg ACCELERATOR=tpu --tag jaxserve .      See docs/deploy.md.
FROM python:3.12-slim

# cpu, tpu, cuda, or cuda12 for an NVIDIA driver older than 580. The wheels bring libtpu and CUDA's libraries.
ARG ACCELERATOR=cpu

RUN --mount=target=/source --mount=type=cache,target=/root/.cache/pip \
    case "$ACCELERATOR" in \
    cpu) extra= ;; \
    tpu | cuda | cuda12) extra="[$ACCELERATOR]" ;; \
    *) echo "ACCELERATOR must be cpu, tpu, cuda or cuda12" >&2 && exit 2 ;; \
    esac && pip install --root-user-action=ignore "/source$extra"

RUN useradd --uid 1000 --user-group --create-home --home-dir /cache jaxserve
USER 1000:1000
WORKDIR /cache

# Weights and compiled steps both go under XDG_CACHE_HOME. A published port cannot reach the container's loopback.
ENV XDG_CACHE_HOME=/cache JAXSERVE_HOST=0.0.0.0
VOLUME /cache
EXPOSE 50051 8000

HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client as h, os, sys; \
    c = h.HTTPConnection('127.0.0.1', int(os.environ.get('JAXSERVE_HTTP_PORT', 8000))); \
    c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]

# No shell stands between, so `docker stop` reaches the server, which drains.
ENTRYPOINT ["jaxserve", "serve"]
