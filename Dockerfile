# The runtime, which serves the export that is mounted at /model. See docs/how-to/deploy.md.
FROM python:3.14-slim
COPY fastk/errors /src/fastk/errors
COPY fastk/runtime /src/fastk/runtime
COPY fastk-runtime /src/fastk-runtime
RUN pip install --no-cache-dir "/src/fastk-runtime[heic]"
USER 65534:65534
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); assert c.getresponse().status == 200"]
ENTRYPOINT ["fastk", "serve", "/model", "--host", "0.0.0.0", "--port", "8000"]
