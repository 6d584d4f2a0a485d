import subprocess
import sys

from rlqual.gates.table import GATES


def test_each_gate_has_its_own_stage_and_explains_only_gates():
    assert len({gate.stage for gate in GATES.values()}) == len(GATES)
    for gate in GATES.values():
        assert set(gate.explains).union(*gate.explains_by_topic.values()) <= GATES.keys()


def test_the_command_line_and_a_recipe_load_without_the_gates():
    code = (
        "import sys, rlqual.cli.app; from rlqual.recipe.loading import load_recipe; load_recipe('smoke'); "
        "sys.exit('rlqual.gates.table' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
