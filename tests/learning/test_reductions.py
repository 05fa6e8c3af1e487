import numpy as np

from lesion_core.extraction.tables import write_results
from lesion_core.learning.fitted import Input
from lesion_core.learning.reductions import Reduction, reduced, reducer_of, share
from lesion_core.recipes.schema import Reduce
from lesion_core.store.results import ResultSet
from lesion_core.store.workspace import Workspace


def test_shared_rows_spare_the_store_but_only_for_the_very_reducer_that_made_them(tmp_path):
    workspace, key = Workspace(tmp_path / "w", create=True), "features-test"
    rows = [(f"{at:032x}", 0) for at in range(40)]
    values = np.random.default_rng(0).standard_normal((40, 12), np.float32)
    write_results(workspace, key, rows, list(values))
    wanted = [
        Reduction(workspace.url, key, Reduce(method="pca", size=size), rows[:30], 0)
        for size in (3, 5)
    ]
    share(wanted, rows)
    stored, empty = (ResultSet(workspace.results(name)) for name in (key, "features-none"))
    for reduction in wanted:
        reducer = reducer_of(reduction, lambda: values[:30])
        turned = reducer.replace(components=-reducer.components)
        for own, results in ((reducer, empty), (turned, stored)):
            found = reduced(
                workspace, Input(id=reduction.key, features=key, reducer=own), results, rows
            )
            np.testing.assert_allclose(found, own.transform(values), atol=1e-5)
