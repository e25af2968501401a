# Python with Gymnasium, for its classic-control and toy-text environments.
ARG BASE=debian:bookworm-slim
FROM $BASE

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates python3 python3-venv \
    && apt-get clean && rm -rf /var/lib/apt/lists/*

ARG PIP_INDEX_URL
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/venv \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/venv.sh \
    && pip install --no-cache-dir 'gymnasium>=1.1,<2'

WORKDIR /app
