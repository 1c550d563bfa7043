"""Run on the VM while the last release still serves: checks the new one's settings, and downloads its weights."""

import sys

from jaxserve.core.console import show_error, show_logs
from jaxserve.core.errors import Error
from jaxserve.core.settings import load_options
from jaxserve.front.access import read_tls
from jaxserve.front.model import open_model

if __name__ == "__main__":
    show_logs()
    try:
        options = load_options({"config": "options.yaml"}, serving=True)
        read_tls(options)
        open_model(options)
    except Error as error:
        show_error(error)
        sys.exit(2)
