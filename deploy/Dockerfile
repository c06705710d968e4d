# From the root of a checkout: docker build -f deploy/Dockerfile -t bgops .
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /src/
COPY bgops /src/bgops
COPY migrations /src/migrations
COPY sql /src/sql
RUN pip install --no-cache-dir "/src[web]"

# Mount or copy bgops.toml here, with any modules that it imports. DATABASE_URL alone is enough for statements.
WORKDIR /etc/bgops
USER 65534
ENTRYPOINT ["bgops"]
CMD ["schedule", "--loop", "--log-format", "json"]
