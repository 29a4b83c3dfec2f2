"""Opens a monitor, and refuses any pairing of model and probe that would mislead."""

import asyncio
import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from checkengine_probes import DEFAULT_MODEL
from checkengine_probes.chat.render import Chat
from checkengine_probes.engines import EngineOptions, open_engine
from checkengine_probes.model.checkpoint import Checkpoint, find_checkpoint
from checkengine_probes.monitor.canary import check_canary
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.probe.bundle import MANIFEST, Bundle, load_bundle
from checkengine_probes.probe.manifest import ModelIdentity
from checkengine_probes.system.errors import CheckEngineError

SHIPPED = Path(__file__).parents[1] / "bundles"


def shipped_bundles() -> Iterator[Bundle]:
    return (load_bundle(file.parent) for file in sorted(SHIPPED.glob(f"*/{MANIFEST}")))


def identify(checkpoint: Checkpoint, chat: Chat, options: EngineOptions) -> ModelIdentity:
    return ModelIdentity(
        name=checkpoint.name,
        fingerprint=checkpoint.fingerprint,
        quantization=checkpoint.quantization or options.arguments.get("quantization"),
        chat_template_sha256=chat.template_sha256,
        num_layers=checkpoint.config.num_hidden_layers,
        width=checkpoint.config.hidden_size,
    )


def match_bundle(
    model: str | None, folder: Path | None, options: EngineOptions, thinking: bool | None = None
) -> tuple[Checkpoint, Chat, Bundle]:
    """A model with its bundle: the given one, else a shipped one. No weights are loaded.

    Without `model`, it is the one that the bundle was trained on, else the default.
    `thinking` is for requests that do not say: by default, as the bundle records.
    """
    bundle = load_bundle(folder) if folder else None
    checkpoint = (
        _model_of(bundle) if bundle and not model else find_checkpoint(model or DEFAULT_MODEL)
    )
    chat = Chat(checkpoint)
    served = identify(checkpoint, chat, options)
    if bundle is None:
        shipped = shipped_bundles()
        matching = (b for b in shipped if b.manifest.model.fingerprint == served.fingerprint)
        if (bundle := next(matching, None)) is None:
            raise CheckEngineError(
                f"No probe is shipped for {served.name}. {how_to_train(checkpoint)}"
            )
    trained = bundle.manifest.model
    # Early bundles name no quantisation for a nested config. Their fingerprint still pins it.
    unrecorded = checkpoint.is_nested and checkpoint.quantization and not trained.quantization
    if trained.quantization != served.quantization and not unrecorded:
        cause = (
            f"quantisation {trained.quantization or 'none'}, not {served.quantization or 'none'}"
        )
    elif not checkpoint.has_fingerprint(trained.fingerprint):
        cause = f"other weights ({trained.name}) than those of {served.name}"
    elif trained.chat_template_sha256 != served.chat_template_sha256:
        cause = f"another chat template than that of {served.name}"
    else:
        chat.thinking = bundle.manifest.thinks(thinking)
        return checkpoint, chat, bundle
    raise CheckEngineError(f"The bundle was trained with {cause}. {how_to_train(checkpoint)}")


async def open_monitor(
    model: str | None = None,
    bundle: Path | None = None,
    options: EngineOptions | None = None,
    *,
    allow_weak_probe: bool = False,
    thinking: bool | None = None,
) -> Monitor:
    """Load, check and return a monitor. End it with `await monitor.engine.close()`."""
    options = options or EngineOptions()
    checkpoint, chat, probe = await asyncio.to_thread(
        match_bundle, model, bundle, options, thinking
    )
    check_strength(probe, allow_weak_probe)
    engine = await open_engine(checkpoint, probe.tap, options)
    try:
        await check_canary(engine, probe.manifest.canary, how_to_train(checkpoint))
    except BaseException:
        await engine.close()
        raise
    return Monitor(checkpoint, chat, engine, probe)


def check_strength(bundle: Bundle, allow_weak_probe: bool) -> None:
    if bundle.manifest.weak and not allow_weak_probe:
        auroc = bundle.manifest.validation_auroc
        raise CheckEngineError(
            f"This probe is not clearly above chance: validation AUROC {auroc.value:.2f} "
            f"({auroc.low:.2f} to {auroc.high:.2f}). Train on more rows or a larger model, or "
            "pass --allow-weak-probe to try it anyway."
        )


def how_to_train(checkpoint: Checkpoint) -> str:
    model = f"--model {shlex.quote(checkpoint.name)}"
    return (
        f"Train one with: checkengine train {model} --out runs/mine\n"
        "Then add: --bundle runs/mine/bundle\n"
        "If it is another quantisation of a model that has a probe, move that one instead: "
        f"checkengine transfer {model} --out bundles/mine"
    )


def _model_of(bundle: Bundle) -> Checkpoint:
    """The model that a bundle was trained on, under its recorded name and not its path."""
    name, folder = bundle.manifest.model.name, bundle.model_folder
    if folder and not Path(folder).is_dir():
        raise CheckEngineError(
            f"This bundle's model, {name}, is no longer at {folder}. Give its folder with --model."
        )
    return replace(find_checkpoint(folder or name), name=name)
