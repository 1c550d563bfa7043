"""Spells options as the `serve` command that has them."""

import shlex
from collections.abc import Collection
from dataclasses import fields

from jaxserve.config.options import SERVE_ONLY, NamedPaths, Options, Words, flag
from jaxserve.utils.files import user_path


def spell_serve(options: Options, also: Collection[str] = ()) -> str:
    """Leaves out the server's and the cluster's options, which may hold keys, except replicas and those in `also`."""
    model = user_path(options.model)
    words = ["jaxserve", "serve", str(model.parent) if model.is_file() else options.model]
    for entry in fields(options)[1:]:
        value = getattr(options, entry.name)
        left_out = entry.metadata["group"] in SERVE_ONLY and entry.name not in ("data_parallel_size", *also)
        if value == entry.default or left_out:
            continue
        words.append(flag(f"no_{entry.name}" if value is False else entry.name))
        if entry.type is NamedPaths:
            words += map("=".join, value)
        elif entry.type is Words:
            words.append(",".join(value))
        elif not isinstance(value, bool):
            words.append(str(value))
    return shlex.join(words)
