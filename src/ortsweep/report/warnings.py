"""The warnings about a sweep's config, data and model, which would otherwise scroll out of sight."""

from ortsweep.store import migrate, products
from ortsweep.store.receipts import Product
from ortsweep.sweep.plan import Plan

_SHARED = {
    "data": products.shards,
    "models": products.exported_model,
    "artifacts": products.artifacts,
    "guards": products.verdict,
}


def warnings_of(plan: Plan) -> list[str]:
    """Each warning once: those of the config, of the jobs before training, and of training unless they name a trial."""
    found = list(plan.warnings)
    for kind, product_of in _SHARED.items():
        for product in (product_of(plan.trials[name]) for name in plan.sharing[kind].values()):
            found += _warnings_of(product, product.key)
    for name, trial in plan.trials.items():
        jobs = {f"train/{name}.{stop}": products.training(trial, stop) for stop in plan.stops}
        jobs |= {f"train/{name}": products.training(trial), f"evaluate/{name}": products.evaluation(trial)}
        found += [each for log, product in jobs.items() for each in _warnings_of(product, log) if name not in each]
    return list(dict.fromkeys(found))


def _warnings_of(product: Product, log: str) -> list[str]:
    if (receipt := product.receipt()) and receipt.warnings is not None:
        return receipt.warnings
    return list(migrate.warnings_in_log(product.output_dir / "logs" / f"{log}.log"))
