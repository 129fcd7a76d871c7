"""The numbers in a tool's results, followed from call to call."""

import re
from collections.abc import Iterator
from itertools import islice

from .reply import Json, parse_json, texts_of

MOST_NUMBERS = 200
LARGEST = 2**53  # beyond this, floats no longer count by one
NUMBER_IN_TEXT = re.compile(r"(?<![\w.-])-?\d{1,15}(?:\.\d+)?(?![\w-])")


def series_in(results: list[Json]) -> dict[str, list[float]]:
    """For each place that holds a number in every result, those numbers in order."""
    found = [dict(islice(_numbers_in_result(result), MOST_NUMBERS)) for result in results]
    return {place: [each[place] for each in found] for place in found[0] if all(place in each for each in found)}


def _numbers_in_result(result: Json) -> Iterator[tuple[str, float]]:
    yield from _numbers(result.get("structuredContent"), "structuredContent")
    texts = texts_of(result)
    yield "the number of text blocks", len(texts)
    for index, text in enumerate(texts):
        yield from _numbers(text if (parsed := parse_json(text)) is None else parsed, f"content[{index}]")


def _numbers(value: object, place: str) -> Iterator[tuple[str, float]]:
    match value:
        case bool():
            return
        case int() | float() if abs(value) < LARGEST:
            yield place, value
        case str():
            for index, number in enumerate(NUMBER_IN_TEXT.finditer(value), start=1):
                yield f"number {index} in {place}", float(number[0])
        case list():
            yield f"the length of {place}", len(value)
            for index, item in enumerate(value):
                yield from _numbers(item, f"{place}[{index}]")
        case dict():
            for key, item in value.items():
                yield from _numbers(item, f"{place}.{key[:100]}")
