"""Run on the VM while the last release still serves: checks the new one's settings, and downloads its weights."""

import sys

from jaxserve.config.sources import load_options
from jaxserve.processing.served_model import open_model
from jaxserve.server.security import read_tls
from jaxserve.utils.errors import Error
from jaxserve.utils.logs import show_error, show_logs

if __name__ == "__main__":
    show_logs()
    try:
        options = load_options({"config": "options.yaml"}, serving=True)
        read_tls(options)
        open_model(options)
    except Error as error:
        show_error(error)
        sys.exit(2)
