# From the root of a clone: docker build -f examples/deploy/Dockerfile -t pendra-vllm .
FROM vllm/vllm-openai:v0.36.0

COPY pyproject.toml README.md LICENSE /opt/pendra-vllm/
COPY pendra_vllm /opt/pendra-vllm/pendra_vllm
RUN python3 -m pip install --no-cache-dir /opt/pendra-vllm

# Mount a volume here, or the disk tier ends with the container.
ENV PENDRA_VLLM_HOME=/var/lib/pendra
# Open to any user id, as /tmp is. The folders that Pendra makes in it are private.
RUN install -d -m 1777 "$PENDRA_VLLM_HOME"
ENTRYPOINT ["vllm", "serve", "--kv-connector", "pendra"]
