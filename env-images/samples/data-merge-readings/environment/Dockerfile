FROM rollfarm-python
COPY data /data
RUN useradd --create-home analyst && install --directory --owner analyst /app
USER analyst
WORKDIR /app
