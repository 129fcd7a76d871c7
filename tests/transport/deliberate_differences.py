"""Where our answers may differ from the SDK's. Each rule's docstring is its row in docs/differences.md."""

import copy

from tests.transport.generated_requests import BOTH

INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, PARSE_ERROR = -32600, -32601, -32602, -32700
ADDED_METHODS = ("logging/setLevel", "resources/subscribe", "resources/unsubscribe")


def _first(case, header):
    return next(iter(case.values(header)), None)


def _error(answer):
    return answer.messages[-1].get("error", {}) if answer.messages else {}


def _is_refusal(answer, status, words=""):
    error = _error(answer)
    return answer.status == status and error.get("code") == INVALID_REQUEST and words in error["message"]


# A leniency returns the request that the SDK must be sent to give our answer.


def one_type_is_enough(case, theirs):
    """`Accept` allows only JSON or only SSE, or is absent"""
    if theirs.status == 406 and _first(case, "accept") in (None, "", "text/event-stream", "application/json"):
        return case.with_header("accept", BOTH)
    return None


def any_loopback_name(case, theirs):
    """A loopback `Host` or `Origin` without a port, or with `https`"""
    header, value = {421: ("host", "localhost"), 403: ("origin", "https://localhost")}.get(theirs.status, (None, "-"))
    return case.with_header(header, None) if _first(case, header) == value else None


def media_type_in_any_case(case, theirs):
    """`Content-Type: Application/JSON`"""
    if theirs.status == 415 and _first(case, "content-type") == "Application/JSON":
        return case.with_header("content-type", "application/json")
    return None


def empty_session_id_is_none(case, theirs):
    """An empty `Mcp-Session-Id`"""
    is_empty = theirs.status == 404 and _first(case, "mcp-session-id") == ""
    return case.with_header("mcp-session-id", None) if is_empty else None


# An allowance says whether two answers that differ do so in its one way.


def json_only_hears_nothing(case, ours, theirs):
    """A JSON-only caller's call emits notifications"""
    if _first(case, "accept") != "application/json":
        return False
    if theirs.messages[:1] and theirs.messages[0].get("method") == "notifications/progress":
        return ours == theirs._replace(messages=theirs.messages[-1:])
    is_stream = case.verb == "GET" or (case.is_modern and case.message.get("method") == "subscriptions/listen")
    return is_stream and _is_refusal(ours, 406, "text/event-stream")


def zero_quality_refuses(case, ours, theirs):
    """`Accept` gives both types `q=0`"""
    return (_first(case, "accept") or "").endswith(";q=0") and _is_refusal(ours, 406)


def media_type_is_exact(case, ours, theirs):
    """`Content-Type` only begins with `application/json`"""
    return _first(case, "content-type") == "application/jsonx" and _is_refusal(ours, 400, "Content-Type")


def refusals_say_why(case, ours, theirs):
    """A refusal before the body is read"""
    if ours.status != theirs.status or ours.status not in (400, 403, 405, 406, 421):
        return False
    is_terse = not theirs.messages or ours.status == 406
    return is_terse and _is_refusal(ours, ours.status)


def parse_errors_say_where(case, ours, theirs):
    """A body that is not JSON"""
    shortened = copy.deepcopy(ours)
    if _error(ours).get("code") == PARSE_ERROR:
        _error(shortened)["message"] = _error(ours)["message"].partition(":")[0]
    return shortened == theirs


def checks_have_one_order(case, ours, theirs):
    """A request that is wrong in two ways"""
    if (theirs.status, theirs.messages) == (400, []) and _first(case, "content-type") in (None, "text/plain"):
        return ours.status in (403, 421)
    if theirs.status == 404 and _first(case, "mcp-session-id") in ("x", "0" * 32):
        is_malformed = _error(ours).get("message", "").startswith(("Content-Type", "Body must", "Parse error"))
        return is_malformed or ours.status in (403, 405, 406, 421)
    return False


def sessions_can_subscribe(case, ours, theirs):
    """`logging/setLevel`, `resources/subscribe` or `resources/unsubscribe` in a session"""
    if case.is_modern or case.message.get("method") not in ADDED_METHODS or ours.status != 200:
        return False
    is_served = ours.messages[0].get("result") == {} or _error(ours).get("code") == INVALID_PARAMS
    return is_served and _error(theirs).get("code") == METHOD_NOT_FOUND


def sessions_are_advertised(case, ours, theirs):
    """`initialize` or `server/discover` in `sticky` and `shared`"""
    widened = copy.deepcopy(theirs)
    if widened.messages and (offered := widened.messages[0].get("result", {}).get("capabilities")):
        offered["logging"] = {}
        for name in ("tools", "prompts", "resources"):
            offered[name] = dict.fromkeys(offered[name], True)
    return widened == ours


def failed_handshake_leaves_nothing(case, ours, theirs):
    """`initialize` fails"""
    return bool(_error(theirs)) and ours == theirs._replace(opens_session=False)


def session_refusals_have_the_id(case, ours, theirs):
    """A request without a session id, or with an unknown one"""
    if not (_is_refusal(theirs, 400, "Missing session ID") or _is_refusal(theirs, 404, "Session not found")):
        return False
    return ours.status == theirs.status and [message | {"id": None} for message in ours.messages] == theirs.messages


LENIENCIES = [one_type_is_enough, any_loopback_name, media_type_in_any_case, empty_session_id_is_none]
EVERYWHERE = [
    json_only_hears_nothing,
    zero_quality_refuses,
    media_type_is_exact,
    refusals_say_why,
    parse_errors_say_where,
    checks_have_one_order,
]
WITH_SESSIONS = [
    sessions_can_subscribe,
    sessions_are_advertised,
    failed_handshake_leaves_nothing,
    session_refusals_have_the_id,
]
