# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t prunery:cpu .
#   docker build -f docker/Dockerfile --target cuda -t prunery:cuda .

FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM python:3.11-slim AS base
ENV PIP_NO_CACHE_DIR=1 PRUNERY_HOME=/data PRUNERY_LOG_FORMAT=json
# The runtime inductor compiles C++, and Triton, to which torch sends some products on a GPU, compiles C.
# `prunery backup` runs pg_dump.
RUN apt-get update && apt-get install -y --no-install-recommends gcc g++ postgresql-client && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 10001 prunery && install -d -o prunery -g prunery /data /shared-tmp
COPY docker/healthcheck.py /usr/local/lib/healthcheck.py
# Without PostgreSQL and S3 the jobs are here, and must outlive the container.
VOLUME /data
WORKDIR /data
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=120s CMD ["python", "/usr/local/lib/healthcheck.py"]
ENTRYPOINT ["prunery"]
CMD ["serve", "--host", "0.0.0.0"]

# torch's default wheels bring their own CUDA libraries, so the host needs only a driver and the container toolkit.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install torch==2.14.1 torchvision==0.29.1
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(ls /wheel/*.whl)[hub,openvino,postgres,s3]"
# Both builds install the same files, so the one for the CPU has to go first.
RUN pip uninstall -y onnxruntime && pip install "onnxruntime-gpu>=1.27"
USER prunery

FROM base AS cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu torch==2.14.1 torchvision==0.29.1
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install "$(ls /wheel/*.whl)[hub,openvino,executorch,postgres,s3]"
USER prunery
