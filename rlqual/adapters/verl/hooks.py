"""Patches verl as each of its processes imports it. Nothing heavy is loaded before that."""

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from rlqual.capture import SESSION_VARIABLE
from rlqual.errors import theirs
from rlqual.guard.import_hook import after_import

STEERED = "steered"  # a file in the scratch folder: the job's optimizers may step, recorded or not
_QUEUE = {"name": "TransferQueueController", "namespace": "transfer_queue"}
_LEAVING_SECONDS = 30  # for that of the phase before
_TAPS = {
    "verl.experimental.agent_loop.agent_loop": "tap_agent_loops",
    "verl.workers.rollout.llm_server": "tap_client",
    "verl.experimental.reward_loop.reward_loop": "tap_rewards",
    "verl.workers.rollout.vllm_rollout.utils": "tap_vllm",
    "sglang.srt.model_executor.model_runner": "tap_sglang",
}


def install(startup: str, variables: dict[str, str]) -> None:
    """`startup` is the folder on PYTHONPATH by which a process gets the hooks, and `variables` go with it."""
    after_import("ray", functools.partial(_reach_workers, startup, variables))
    after_import("hydra._internal.hydra", _contain_hydra)
    after_import("verl.trainer.ppo.v1.trainer_base", _steer)
    after_import("verl.trainer.ppo.ray_trainer", _refuse_the_older_trainer)
    for name, tap in _TAPS.items():
        after_import(name, functools.partial(_tap, tap))


def _reach_workers(startup: str, variables: dict[str, str], ray: Any) -> None:
    """The workers of a cluster that is running already inherit nothing from the command."""
    init: Callable[..., Any] = ray.init

    @functools.wraps(init)
    def hooked_init(*arguments: Any, **keywords: Any) -> Any:
        if "verl" not in sys.modules:
            return theirs(init, *arguments, **keywords)
        environment = dict(keywords.get("runtime_env") or {})
        given = dict(environment.get("env_vars") or {})
        path = os.pathsep.join([startup, given.get("PYTHONPATH", "${PYTHONPATH}")])  # Ray fills in the node's own
        keywords["runtime_env"] = environment | {"env_vars": given | variables | {"PYTHONPATH": path}}
        os.environ.setdefault("RAY_OVERRIDE_JOB_RUNTIME_ENV", "1")  # the check may itself be a submitted job
        context = theirs(init, *arguments, **keywords)
        if not Path(os.environ[SESSION_VARIABLE]).with_name(STEERED).exists():
            _require_no_other_job(ray)
        return context

    ray.init = hooked_init


def _require_no_other_job(ray: Any) -> None:
    """All verl jobs of a cluster share one queue, and would take each other's samples."""
    for _ in range(_LEAVING_SECONDS):
        if _QUEUE not in ray.util.list_named_actors(all_namespaces=True):
            return
        time.sleep(1)
    from rlqual.capture.session import give_up

    give_up("another verl job is running on this Ray cluster, and the two would share its TransferQueue. Use another.")


def _contain_hydra(module: Any) -> None:
    """It saves the configuration, with its secrets, in a new folder at every launch."""
    run_job = module.run_job

    @functools.wraps(run_job)
    def contained(*arguments: Any, **keywords: Any) -> Any:
        if "verl" in sys.modules and "config" in keywords:
            keywords["config"].hydra.run.dir = str(Path(os.environ[SESSION_VARIABLE]).with_name("hydra"))
        return theirs(run_job, *arguments, **keywords)

    module.run_job = contained


def _tap(name: str, module: ModuleType) -> None:
    from rlqual.adapters.verl import taps

    getattr(taps, name)(module)


def _steer(module: Any) -> None:
    construct = module.PPOTrainer.__init__

    @functools.wraps(construct)
    def steered_init(self: Any, config: Any) -> None:
        from rlqual.adapters.verl.driver import Driver

        driver = Driver(config)
        theirs(construct, self, config)
        driver.steer(self)
        Path(driver.session.scratch, STEERED).touch()

    module.PPOTrainer.__init__ = steered_init


def _refuse_the_older_trainer(module: Any) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        from rlqual.capture.session import give_up

        give_up("the check follows the trainer of verl 0.9, and this is the older one. Set trainer.use_v1=True.")

    module.RayPPOTrainer.__init__ = refuse
