"""The route of a row from the model to this process, through vLLM's internals.

worker:    projects the model's auxiliary hidden states, one row for each token of a step
scheduler: sends each token with its own row
fairness:  shares the batch among tenants
transport: carries the rows to the caller, in a field of vLLM's output that we borrow

vLLM imports the first two by name in its own processes. They patch torch, so we never do.
"""

from typing import TypedDict

WORKER = f"{__name__}.worker.TapWorker"
SCHEDULER = f"{__name__}.scheduler.make_scheduler"

TAP_KEY = "checkengine_tap"  # a `Layout` in additional_config, an `Order` in a request's extra_args


class Layout(TypedDict):
    layers: list[int]
    width: int
    num_projections: int | None  # None for whole streams


class Order(TypedDict):
    tenant: str
    start: int | None  # the prompt's rows are wanted from here on; None for the reply's


def row_shape(layout: Layout) -> tuple[int, int]:
    return len(layout["layers"]), layout["num_projections"] or layout["width"]


def row_bytes(layout: Layout) -> int:
    num_layers, num_columns = row_shape(layout)
    return 4 * num_layers * num_columns  # float32
