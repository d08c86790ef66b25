"""Prometheus metrics, and one JSON log line for each request.

Both name a request by its route's template, since a path may hold a secret such as an id.
"""

import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

import prometheus_client as prometheus
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

REQUEST_ID_HEADER = "X-Request-ID"
DECISION_KEY = "fastk.decision"  # in the ASGI scope
UNMATCHED_ROUTE = "unmatched"
LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)  # seconds
REQUEST_LOGGER = logging.getLogger("fastk.requests")


def record_decision(
    request: Request, label: str | None, reason: str | None = None, score: float | None = None
) -> None:
    """`label` and `reason` become metric labels, so they must never hold a client's text."""
    request.scope[DECISION_KEY] = {"label": label, "reason": reason, "score": score}


class ServiceMonitor:
    """Records finished requests.

    Args:
        model_id: Is in each log line.
        get_queue_depth: Returns the number of uploads in progress.
    """

    def __init__(self, model_id: str, get_queue_depth: Callable[[], int]) -> None:
        self._model_id = model_id
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._request_counter = prometheus.Counter(
            "fastk_requests",
            "Finished requests",
            ["route", "status", "label", "reason"],
            registry=registry,
        )
        self._latency_histogram = prometheus.Histogram(
            "fastk_request_duration_seconds",
            "Time from the request's headers to the end of its response",
            ["route"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        prometheus.Gauge(
            "fastk_queue_depth",
            "Uploads that are arriving, waiting or being scored",
            registry=registry,
        ).set_function(get_queue_depth)

    async def get_metrics(self) -> Response:
        """Request counts, latency and queue depth, in Prometheus's text format."""
        content = prometheus.generate_latest(self._registry)
        return Response(content, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    def record_request(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", UNMATCHED_ROUTE)
        decision = {"label": "error"} if status >= 400 else scope.get(DECISION_KEY, {})
        label, reason = decision.get("label") or "", decision.get("reason") or ""
        self._request_counter.labels(route, status, label, reason).inc()
        self._latency_histogram.labels(route).observe(seconds)
        entry: dict[str, Any] = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": request_id,
            "method": scope["method"],
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
            **{key: value for key, value in decision.items() if value is not None},
            "model_id": self._model_id,
        }
        REQUEST_LOGGER.info(json.dumps(entry))


class MonitoringMiddleware:
    """Gives each request an id, and reports it to `monitor` however it ends."""

    def __init__(self, app: ASGIApp, monitor: ServiceMonitor) -> None:
        self._app, self._monitor = app, monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request_id, status, start_time = uuid4().hex, 500, time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)[REQUEST_ID_HEADER] = request_id
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            seconds = time.perf_counter() - start_time
            self._monitor.record_request(scope, request_id, status, seconds)
