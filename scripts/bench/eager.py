"""Runs `jaxserve serve` with an engine that tries every draft, however badly random weights make them."""

import sys
from collections.abc import Callable
from typing import Any

from jaxserve.scheduler import drafts

SERVE = sys.executable, "-m", __spec__.name, "serve"


def try_every_draft(replace: Callable[[Any, str, Any], None] = setattr) -> None:
    replace(drafts.Acceptance, "chance", lambda *_, **__: 1.0)
    replace(drafts.DraftPlanner, "_depth", lambda self, *_: self._shapes.drafts)
    replace(drafts.DraftPlanner, "_best", lambda self, rates, _: len(rates) - 1)


def main() -> int:
    if sys.argv[1] != "serve":  # the front has started this as its engine
        from jaxserve import launch

        try_every_draft()
        launch.main()
    import jaxserve.server.main  # noqa: F401 - it sets transformers up, so it comes first
    from jaxserve import cli
    from jaxserve.server import supervisor

    supervisor.ENGINE = "-m", __spec__.name
    return cli.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
