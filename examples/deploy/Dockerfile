# Build this in your application's folder, with callq's wheel (python -m build) in wheels/.
FROM python:3.13-slim
# tini reaps the programs that jobs leave behind.
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/*
COPY wheels/ /wheels/
RUN pip install --no-cache-dir /wheels/*.whl && useradd --create-home app
USER app
WORKDIR /home/app
COPY --chown=app . .
# Give the store when you run it: docker run -e CALLQ_URL=redis://redis:6379/0 ...
HEALTHCHECK --interval=30s --timeout=15s CMD ["callq", "health"]
ENTRYPOINT ["tini", "--"]
# Docker kills a container 10 seconds after it asks it to stop.
CMD ["callq", "process", "--grace", "8s"]
