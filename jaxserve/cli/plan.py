import json
import logging
import sys
from argparse import Namespace

import jax

from jaxserve.cli.experiment import check_output, write_output
from jaxserve.cli.parser import given_model_options
from jaxserve.cli.terminal import show
from jaxserve.core.files import user_path
from jaxserve.core.settings import load_options
from jaxserve.front.model import read_shape
from jaxserve.planning.answer import answer
from jaxserve.planning.slices import find_gpus, find_slice, slices_of


def run(arguments: Namespace) -> None:
    options = load_options(given_model_options(arguments), serving=True)
    target = find_slice(arguments.tpu) if arguments.gpu is None else find_gpus(arguments.gpu)
    if arguments.json is not None:
        model = user_path(options.model).resolve()
        check_output("--json", arguments.json, {model, model / "config.json"})
    jax.config.update("jax_platforms", "cpu")  # so that a plan may be made beside a running server
    jax.config.update("jax_num_cpu_devices", slices_of(target.generation)[-1].devices)
    for name in "startup", "sizing":  # they would speak of each slice that is tried, as if it ran
        logging.getLogger(f"jaxserve.runtime.{name}").setLevel(logging.ERROR)

    shapes = [read_shape(name, options) for name in (options.model, options.draft_model) if name]
    text, facts = answer([spec for spec, _ in shapes], shapes[0][1], options, target, compiling=arguments.compile)
    if arguments.json:
        write_output(arguments.json, f"{json.dumps(facts, indent=2)}\n".encode())
    show(text + "\n")
    if not facts["fits"]:
        sys.exit(1)
