"""Reads a whole input once before any model loads, to refuse its mistakes and to say how it is understood."""

import json
import logging
from array import array
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxserve.config.options import flag
from jaxserve.server.http_api.openai.generate import check_body
from jaxserve.tools.batch.rows import Flags, Row
from jaxserve.tools.records import located
from jaxserve.utils.errors import InvalidArgument, brief

logger = logging.getLogger(__name__)

MOST_NAMED = 20  # keys that are not settings

type Rows = Callable[[], Iterator[Row]]  # reads the input from its start


def survey(name: str, rows: Rows, flags: Flags) -> Sequence[int]:
    """Returns each row's digest. As at OpenAI, a wrong body in the batch format fails alone, when its turn comes."""
    digests = array("Q")
    custom_ids = array("q")
    settings: set[str] = set()
    extra: set[str] = set()
    for row in rows():
        digests.append(row.digest())
        if row.in_batch_format:
            custom_ids.append(hash(repr(row.labels["custom_id"])))
            continue
        with located(f"{name}: {row.location}"):
            check_body(row.url, json.loads(json.dumps(row.body)))
        settings.update(row.settings)
        if len(extra) < MOST_NAMED:
            extra.update(row.labels.get("extra", ()))
    if not digests:
        raise InvalidArgument(f"{name} has no prompts")
    _refuse_repeats(name, rows, custom_ids)
    if settings:
        replaced = {key: flag("adapter" if key == "model" else key) for key in flags.sampling}
        named = [f"{key} (in place of {replaced[key]})" if key in replaced else key for key in sorted(settings)]
        level = logging.WARNING if settings & flags.sampling.keys() else logging.INFO
        logger.log(level, "In %s, these act as settings of their rows: %s", name, ", ".join(named))
    if extra:
        logger.info("These are not settings, and are copied to the output as they are: %s", brief(sorted(extra)))
    return digests


def _refuse_repeats(name: str, rows: Rows, hashes: Sequence[int]) -> None:
    ordered = np.sort(hashes)
    repeated = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    locations: dict[str, str] = {}
    for row in rows() if repeated else ():
        custom_id = repr(row.labels.get("custom_id"))
        if hash(custom_id) in repeated and locations.setdefault(custom_id, row.location) != row.location:
            raise InvalidArgument(
                f"{name}: {row.location} has the custom_id {brief(custom_id, 60)}, as {locations[custom_id]} does; "
                "give each request its own"
            )
