"""JSON-RPC validation: pygls does not answer malformed requests, or any after `shutdown`."""

from typing import Any

from lsprotocol.types import EXIT, INITIALIZE, ErrorCodes
from pygls.exceptions import JsonRpcException
from pygls.protocol import LanguageServerProtocol


class ValidatingProtocol(LanguageServerProtocol):
    _is_initialized = False

    def structure_message(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return `data` unchanged; `handle_message` converts it, and can answer with its ID on
        failure.
        """
        return data

    def handle_message(self, message: Any) -> None:
        if not isinstance(message, dict) or type(message.get("id", 0)) not in (int, str):
            if not _is_response(message):
                self.send_error(None, ErrorCodes.InvalidRequest, "not a JSON-RPC message")
            return
        error = None if _is_response(message) else self._find_request_error(message)
        if error is None:
            try:
                structured = super().structure_message(message)
            except JsonRpcException:
                error = ErrorCodes.InvalidParams, "invalid parameters for this method"
            else:
                self._is_initialized |= message.get("method") == INITIALIZE
                super().handle_message(structured)
        if error and "id" in message and not _is_response(message):
            self.send_error(message["id"], *error)

    def send_error(self, request_id: int | str | None, code: ErrorCodes, reason: str) -> None:
        error = {"code": code.value, "message": reason}
        self._send_data({"jsonrpc": self.VERSION, "id": request_id, "error": error})

    def _find_request_error(self, message: dict[str, Any]) -> tuple[ErrorCodes, str] | None:
        """Return the error code and text if `message` must be rejected, else None."""
        method = message.get("method")
        if message.get("jsonrpc") != self.VERSION or not isinstance(method, str):
            return ErrorCodes.InvalidRequest, "not a JSON-RPC 2.0 request"
        if method == EXIT and "id" not in message:
            return None
        if self._shutdown:
            return ErrorCodes.InvalidRequest, "the server was shut down"
        if not self._is_initialized and method != INITIALIZE:
            return ErrorCodes.ServerNotInitialized, "`initialize` must come first"
        if method not in self.fm.builtin_features | self.fm.features and "id" in message:
            return ErrorCodes.MethodNotFound, f"unknown method {method!r}"
        return None


def _is_response(message: object) -> bool:
    return (
        isinstance(message, dict)
        and "method" not in message
        and ("result" in message or "error" in message)
    )
