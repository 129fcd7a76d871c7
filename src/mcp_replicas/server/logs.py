"""JSON logs on stderr. A line logged during a request carries the id that nginx gave the request."""

import logging

from pythonjsonlogger.core import RESERVED_ATTRS
from pythonjsonlogger.json import JsonFormatter

from ..execution.attempt import current_attempt
from ..settings import Settings


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_add_request_id)
    handler.setFormatter(
        JsonFormatter(
            ["levelname", "name", "message", "process"],
            rename_fields={"levelname": "level", "name": "logger", "process": "pid"},
            static_fields={"replica": settings.replica},
            reserved_attrs=[*RESERVED_ATTRS, "color_message"],
            timestamp="time",
        )
    )
    logging.basicConfig(handlers=[handler], level=settings.log_level.upper(), force=True)
    logging.captureWarnings(True)
    for name in ("gunicorn.error", "uvicorn.error", "fastmcp"):  # these bring handlers of their own
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.NOTSET)


def _add_request_id(record: logging.LogRecord) -> bool:
    attempt = current_attempt.get()
    if attempt:
        record.request_id = attempt.call_id
    return True
