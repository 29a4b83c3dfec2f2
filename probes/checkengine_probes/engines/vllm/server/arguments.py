"""Reads the command line of `vllm serve` with vLLM's own parser."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.cli_args import validate_parsed_serve_args
from vllm.logger import configure_logging_from_args
from vllm.renderers.chat_utils import load_chat_template

from checkengine_probes.engines import EngineOptions
from checkengine_probes.engines.vllm.refusals import check_arguments, check_device, refuse
from checkengine_probes.engines.vllm.settings import NAMES, Parser
from checkengine_probes.system.errors import CheckEngineError

_ONE_PROCESS = "replies are watched in one HTTP process; run more replicas for more"
_REFUSED = {
    _ONE_PROCESS: "grpc grpc_port headless data_parallel_multi_port_external_lb",
    "the bundle is matched to the model's own chat template": "trust_request_chat_template",
}
_REFUSED_VARIABLES = {
    "VLLM_USE_RUST_FRONTEND": "its replies would not be watched",
    "VLLM_SERVER_DEV_MODE": "its routes let any client change the tap and the weights",
}


@dataclass(frozen=True)
class ServeArguments:
    namespace: Namespace  # vLLM's own
    model: str | None
    engine: EngineOptions  # with the engine's arguments that were given

    @property
    def host(self) -> str:
        return self.namespace.host or "0.0.0.0"

    @property
    def api_keys(self) -> list[str]:
        return [key for key in self.namespace.api_key or [envs.VLLM_API_KEY] if key]

    @property
    def served_name(self) -> str | None:
        names = self.namespace.served_model_name
        return names[0] if names else self.model

    def check_template(self, template: str) -> None:
        """`template` is the model's own."""
        if load_chat_template(self.namespace.chat_template) not in (None, template):
            refuse(
                "chat_template",
                "the bundle was trained with the model's own; put this one in a copy of the "
                "model's folder, and train there",
            )

    def check_adapter(self, name: str) -> None:
        """That `name` stands for one adapter for as long as the server runs."""
        modules = self.namespace.lora_modules if self.namespace.enable_lora else None
        if name not in [module.name for module in modules or ()]:
            raise CheckEngineError(
                f"--adapter-bundle names {name!r}, which takes --enable-lora and "
                f"--lora-modules {name}=FOLDER."
            )
        if envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
            raise CheckEngineError(
                "--adapter-bundle cannot be used with VLLM_ALLOW_RUNTIME_LORA_UPDATING: a client "
                "could load other weights under the adapter's name."
            )


def read_arguments(argv: Sequence[str], defaults: Mapping[str, str]) -> ServeArguments:
    """`defaults` replace vLLM's own, by the Python names of its flags."""
    parser = Parser(prog="checkengine vllm")
    serve = ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    serve.set_defaults(**defaults)
    try:
        namespace = parser.parse_args(["serve", *argv])
        configure_logging_from_args(namespace)
        validate_parsed_serve_args(namespace)
    except (ValueError, TypeError, IndexError) as error:
        parser.error(str(error).removeprefix("Error: "))
    given: dict[str, Any] = {
        name: value for name, value in vars(namespace).items() if value != serve.get_default(name)
    }
    flagged_model = given.pop("model", None)
    check_arguments(given, _REFUSED)
    if given.get("api_server_count", 1) != 1:
        refuse("api_server_count", _ONE_PROCESS)
    for variable, reason in _REFUSED_VARIABLES.items():
        if getattr(envs, variable):
            raise CheckEngineError(f"{variable} cannot be set: {reason}.")
    check_device()
    of_engine = {name: value for name, value in given.items() if name in NAMES}
    model = namespace.model_tag or flagged_model
    return ServeArguments(namespace, model, EngineOptions("vllm", arguments=of_engine))
