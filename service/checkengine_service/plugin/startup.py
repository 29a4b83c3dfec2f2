"""Starts vLLM's server with the plug-in. Its port takes no connection until every check passes."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from checkengine_probes.engines.vllm.server.arguments import ServeArguments
from checkengine_probes.engines.vllm.server.launch import VllmServer
from checkengine_probes.monitor.canary import check_canary
from checkengine_probes.monitor.monitor import Monitor
from checkengine_probes.monitor.startup import check_strength, how_to_train, match_bundle
from checkengine_service.plugin.middleware import Plugin, follow
from checkengine_service.plugin.probes import (
    Probe,
    Probes,
    how_to_train_adapter,
    join_taps,
    load_adapter_bundle,
)
from checkengine_service.service import Service


async def serve_with_plugin(
    service: Service,
    arguments: ServeArguments,
    folder: Path | None,
    adapter_folders: Mapping[str, Path],
    allow_weak_probe: bool,
) -> None:
    """Serve until told to stop. The folders are the bundles of the model and of its adapters."""
    checkpoint, chat, bundle = match_bundle(arguments.model, folder, arguments.engine)
    check_strength(bundle, allow_weak_probe)
    arguments.check_template(chat.tokenizer.get_chat_template())
    adapter_bundles = {}
    for name, adapter_folder in adapter_folders.items():
        arguments.check_adapter(name)
        adapter_bundles[name] = load_adapter_bundle(name, adapter_folder, bundle, allow_weak_probe)
    tap, (pick, *picks) = join_taps([each.tap for each in (bundle, *adapter_bundles.values())])

    settings, probes = service.settings, Probes()
    keys = settings.all_keys if settings.needs_key else ()
    server = VllmServer(arguments, arguments.model or checkpoint.name, keys)
    with server.listener:
        engine = await server.start_engine(checkpoint, tap)
        try:
            base = engine.view(pick)
            await check_canary(base, bundle.manifest.canary, how_to_train(checkpoint))
            await server.build_app(engine, partial(follow, probes))
            service.start(Monitor(checkpoint, chat, base, bundle))
            probes.base = Probe(bundle, base, service.operations.recorder)
            for (name, its_bundle), its_pick in zip(adapter_bundles.items(), picks, strict=True):
                view = engine.view(its_pick, server.adapter(name))
                await check_canary(view, its_bundle.manifest.canary, how_to_train_adapter(name))
                recorder = service.operations.recorder_for(its_bundle, name)
                probes.adapters[name] = Probe(its_bundle, view, recorder)
            await server.serve(partial(Plugin, service=service))
        finally:
            await service.close()
            await engine.close()
