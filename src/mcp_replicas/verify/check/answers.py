"""Answers to a tool's questions, made up from their schemas."""

from .reply import Json, as_list, as_object

LONGEST_TEXT = 1000
TEXT_BY_FORMAT = {
    "email": "check@example.com",
    "uri": "https://example.com/",
    "date": "2030-01-01",
    "date-time": "2030-01-01T00:00:00Z",
}


def answer_all(input_requests: object) -> Json:
    return {key: _answer(as_object(request)) for key, request in as_object(input_requests).items()}


def _answer(request: Json) -> Json:
    schema = as_object(as_object(request.get("params")).get("requestedSchema"))
    if not schema:
        return {"action": "decline"}
    fields = as_object(schema.get("properties"))
    return {"action": "accept", "content": {name: _value(as_object(field)) for name, field in fields.items()}}


def _value(schema: Json) -> object:
    if schema.get("default") is not None:
        return schema["default"]
    if choices := _choices(schema):
        return choices[0]
    match schema.get("type"):
        case "boolean":
            return True
        case "integer" | "number":
            return _within(schema, "minimum", 1, "maximum")
        case "array":
            return _choices(as_object(schema.get("items")))[: _size(schema, "minItems", 1, "maxItems")]
    filler = ("check" * LONGEST_TEXT)[: _size(schema, "minLength", len("check"), "maxLength")]
    return TEXT_BY_FORMAT.get(str(schema.get("format")), filler)


def _choices(schema: Json) -> list[object]:
    options = map(as_object, [schema, *as_list(schema.get("oneOf")), *as_list(schema.get("anyOf"))])
    return as_list(schema.get("enum")) or [option["const"] for option in options if "const" in option]


def _size(schema: Json, lowest: str, wanted: int, highest: str) -> int:
    return int(max(0, min(_within(schema, lowest, wanted, highest), LONGEST_TEXT)))


def _within(schema: Json, lowest: str, wanted: float, highest: str) -> float:
    if isinstance(bound := schema.get(lowest), int | float):
        wanted = max(wanted, bound)
    if isinstance(bound := schema.get(highest), int | float):
        wanted = min(wanted, bound)
    return wanted
