"""The SDK's private functions that our transport calls, so that it behaves as the SDK's own does."""

from mcp.server._malformed import check_request_id as check_request_id
from mcp.server._malformed import recover_request_id as recover_request_id
from mcp.server._streamable_http_modern import _is_handler_error, _mcp_param_rejection
from mcp.server.runner import ServerRunner
from mcp.server.subscriptions import _honored_subset
from mcp.shared._otel import send_span as send_span

# The public `on_request` is this method, cached on the runner. That makes a reference cycle, which would leave each
# call to the garbage collector.
on_request = ServerRunner._on_request
honored_subset = _honored_subset
is_handler_error = _is_handler_error
param_header_rejection = _mcp_param_rejection
