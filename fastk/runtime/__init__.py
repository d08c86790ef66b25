"""Everything that runs an export. It imports no other part of fastk but `errors`."""

import os

VERSION = "0.3.0"

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# The hub client passes these to poll(), which overflows above 24 days. It reads them on import.
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if (_seconds := os.environ.get(_name, "")).isdecimal():
        os.environ[_name] = str(min(int(_seconds), 86_400))
