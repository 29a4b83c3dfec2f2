"""Monitored generation on the vLLM engine, against stock vLLM and against vllm-lens."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.harness import SMALL, Options, Row
from benchmarks.on_vllm import workloads
from benchmarks.on_vllm.processes import ROOT, running, shared_flags, vllm_build
from benchmarks.on_vllm.workloads import Contender, Request, Tally, compete, tokens_per_second
from benchmarks.probe import bundle_for
from checkengine_probes.chat.render import Chat
from checkengine_probes.model.checkpoint import find_checkpoint

_LENS = ROOT / ".vllm-lens"


def measure(options: Options) -> list[Row]:
    model, build = options.model_or(SMALL), vllm_build()
    with bundle_for(model) as bundle, _start("checkengine", model, bundle) as starting:
        with _start("stock", model, bundle) as stock:
            ours = _ready(starting)
            rows = _against_stock(options, model, [ours, _ready(stock)], f"stock {build}")
        return [*rows, _against_lens(options, model, bundle, ours)]


def _against_stock(
    options: Options, model: str, contenders: list[Contender], name: str
) -> list[Row]:
    def microseconds(tallies: list[Tally]) -> list[float]:
        return [1e6 * tally.caller_cpu_seconds / tally.new_tokens for tally in tallies]

    rows = []
    for count, rounds in workloads.STREAMS.items():
        workload = workloads.streams(options, count)
        ours, stock = compete(contenders, workload, options.size(rounds, 1))
        work = f"vLLM engine, {workloads.describe(options, count)}"
        speed, stock_speed = tokens_per_second(ours), tokens_per_second(stock)
        shares = [100 * tally.tap_seconds / tally.seconds for tally in ours]
        caller = f"{work}: the calling process's CPU time"
        rows += [
            Row(work, "tokens/s", speed, model, name, stock_speed, at_least=0.98),
            Row(f"{work}: the tap's share of a step", "%", shares, model, at_most=2),
            Row(caller, "µs a token", microseconds(ours), model, name, microseconds(stock)),
        ]
    return rows


def _against_lens(options: Options, model: str, bundle: Path, ours: Contender) -> Row:
    count = options.size(16, 2)
    work = f"vLLM engine, {count} chats that share a {workloads.SYSTEM_TOKENS:,}-token prompt"
    if not _LENS.exists():
        return Row(work, not_measured="needs `make install-vllm-lens`")
    workload = workloads.shared_prompt(options, Chat(find_checkpoint(model)), count)
    with _start("vllm-lens", model, bundle) as lens:
        results = compete([ours, _ready(lens)], workload, options.size(3, 1))
    speed, lens_speed = ([count / tally.seconds for tally in own] for own in results)
    return Row(work, "requests/s", speed, model, "vllm-lens", lens_speed, at_least=2)


@contextmanager
def _start(kind: str, model: str, bundle: Path) -> Iterator[Connection]:
    """Without waiting, so that two contenders can load side by side."""
    near, far = Pipe()
    arguments = [str(far.fileno()), kind, model, str(bundle), *shared_flags(find_checkpoint(model))]
    env = {"PYTHONPATH": str(_LENS)} if kind == "vllm-lens" else {}
    with near, running("benchmarks.on_vllm.in_python", arguments, env, [far.fileno()]):
        far.close()  # so that the contender's death ends our wait
        yield near


def _ready(pipe: Connection) -> Contender:
    def play(requests: list[Request]) -> Tally:
        pipe.send(requests)
        return Tally(*pipe.recv())

    pipe.recv()
    return play
