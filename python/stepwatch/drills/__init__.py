"""Small real jobs, each with a planted fault or a healthy trap, and what the verdict must be."""

from stepwatch.importing import without_collections

with without_collections():
    from stepwatch.drills import (
        deaths,
        healthy,
        imbalances,
        layouts,
        mismatches,
        numerics,
        slowdowns,
        stalls,
        stragglers,
    )
    from stepwatch.drills.drill import Drill

DRILLS: dict[str, Drill] = {
    drill.name: drill
    for module in (
        deaths,
        stalls,
        mismatches,
        stragglers,
        layouts,
        imbalances,
        slowdowns,
        numerics,
        healthy,
    )
    for drill in vars(module).values()
    if isinstance(drill, Drill)
}
