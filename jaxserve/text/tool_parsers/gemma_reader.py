"""Reads the calls of Gemma 4, whose keys have no quotes and whose strings have no escapes.

    call:weather{city:<|"|>Oslo<|"|>,days:3}

JSON is read in any place too.
"""

import re

from jaxserve.text.scanner import Reading
from jaxserve.text.tool_parsers.call_reader import Call, CallReader
from jaxserve.text.tool_parsers.json_reader import JsonReader

QUOTE = '<|"|>'
BARE_KEY = re.compile(r"""[^:,{}\[\]<>"'\n]*""")


class _ValueReader(JsonReader):
    def _opening_quote(self) -> Reading[str]:
        return (yield from super()._opening_quote()) or (yield from self._scanner.at(QUOTE))

    def _key(self) -> Reading[str]:
        if (yield from self._opening_quote()):
            return (yield from super()._key())
        return (yield from self._scanner.take(BARE_KEY)).rstrip()


class GemmaReader(CallReader):
    json_reader = _ValueReader
    other_markers = (QUOTE,)

    def _read_after_name(self, call: Call, json: JsonReader, name: str) -> Reading[bool]:
        if not (name.startswith("call:") and (yield from self._scanner.skip_space()) == "{"):
            return False
        return (yield from self._read_arguments_of(name.removeprefix("call:"), call, json))
