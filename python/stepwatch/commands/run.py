"""`stepwatch run`: torchrun's arguments, and stepwatch's options."""

import argparse
import dataclasses
import os
import time

from torch.distributed.run import get_args_parser

from stepwatch import adapter, launch, torchrun
from stepwatch.commands import CANNOT_RUN
from stepwatch.messages import say
from stepwatch.options import Options


def main(argv: list[str]) -> int:
    parser = get_args_parser()
    parser.prog = "stepwatch run"
    parser.description = "Launch a job through torchrun, and watch it."
    own = parser.add_argument_group("stepwatch's options (also STEPWATCH_* variables)")
    fields = dataclasses.fields(Options)
    for field in fields:
        own.add_argument(
            *dict.fromkeys([f"--{field.name.replace('_', '-')}", f"--{field.name}"]),
            metavar=field.metadata["metavar"],
            help=field.metadata["help"],
        )
    arguments = parser.parse_args(argv)
    try:
        options = Options.resolve({field.name: getattr(arguments, field.name) for field in fields})
        adapter.ensure()
    except (ValueError, adapter.SetupError) as error:
        say(str(error))
        return CANNOT_RUN
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        say(
            "TORCH_DEVICE_BACKEND_AUTOLOAD keeps `import torch` from starting the recording. "
            "Unset it, or call stepwatch.init() in the script."
        )
    if options.dir is None:
        options = dataclasses.replace(options, dir=launch.default_directory(_run_name(arguments)))
    return torchrun.run(options, arguments)


def _run_name(arguments: argparse.Namespace) -> str:
    if arguments.nnodes in ("1", "1:1"):
        return time.strftime("%Y%m%d-%H%M%S")
    # Several nodes must reach the same name, and their clocks differ.
    return f"job-{arguments.rdzv_id}" if arguments.rdzv_id != "none" else "default"
