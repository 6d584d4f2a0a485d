from graphlib import TopologicalSorter

import grimp


def test_no_module_is_in_an_import_circle():
    """The rule in .importlinter compares siblings, and so misses a circle through a package's own `__init__`."""
    graph = grimp.build_graph("rlqual", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # its CycleError names the circle
    assert order.index("rlqual.errors") < order.index("rlqual.gates.judgement") < order.index("rlqual.pipelines.stages")
