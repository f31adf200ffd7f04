"""The backend's lines in Triton's log."""

import logging

import triton_python_backend_utils as pb_utils


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = self.format(record).encode(errors="backslashreplace").decode()
        if record.levelno >= logging.ERROR:
            pb_utils.Logger.log_error(line)
        elif record.levelno >= logging.WARNING:
            pb_utils.Logger.log_warn(line)
        else:
            pb_utils.Logger.log_info(line)


def log_to_triton(model: str) -> None:
    handler = _TritonHandler()
    prefix = f"[triton-vllm] {model}: ".replace("%", "%%")
    handler.setFormatter(logging.Formatter(prefix + "%(message)s"))
    for logger in map(logging.getLogger, ("triton_vllm_server", "triton_vllm_protocol")):
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False
