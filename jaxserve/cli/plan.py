"""`jaxserve plan` finds whether a model fits some chips, without them."""

import json
import sys
from argparse import Namespace

from jaxserve.cli.experiment import check_output, write_output
from jaxserve.cli.parser import given_model_options
from jaxserve.cli.terminal import show
from jaxserve.config.sources import load_options
from jaxserve.processing.model_config import read_drafters, read_spec
from jaxserve.tools.plan.answer import answer
from jaxserve.tools.plan.fit import stay_off_accelerators
from jaxserve.tools.plan.slices import find_gpus, find_slice
from jaxserve.utils.files import user_path


def run(arguments: Namespace) -> None:
    options = load_options(given_model_options(arguments), serving=True)
    target = find_slice(arguments.tpu) if arguments.gpu is None else find_gpus(arguments.gpu)
    if arguments.json is not None:
        model = user_path(options.model).resolve()
        check_output("--json", arguments.json, {model, model / "config.json"})
    stay_off_accelerators()
    spec = read_spec(options.model, options)
    specs = [spec, *read_drafters(options, spec)]
    text, facts = answer(specs, options, target, compiling=arguments.compile)
    if arguments.json:
        write_output(arguments.json, f"{json.dumps(facts, indent=2)}\n".encode())
    show(text + "\n")
    if not facts["fits"]:
        sys.exit(1)
