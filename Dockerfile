# The official image builds CPython with profile-guided and link-time optimisation, as
# docs/reference/performance.md assumes.
FROM python:3.13-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/sandbank && /opt/sandbank/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.13-slim
COPY --from=build /opt/sandbank /opt/sandbank
RUN useradd --uid 10001 sandbank && install -d -o sandbank -m 700 /data
USER 10001
ENV PATH=/opt/sandbank/bin:$PATH SANDBANK_HOME=/data SANDBANK_HOST=0.0.0.0 SANDBANK_PORT=4000
COPY deploy/healthcheck.py /opt/sandbank/
EXPOSE 4000
HEALTHCHECK --interval=5s --timeout=8s --start-period=20s \
    CMD ["python", "/opt/sandbank/healthcheck.py"]
ENTRYPOINT ["sandbank"]
CMD ["serve"]
