"""packet, continuous, split, resume, gates, receipt and qualified, and their launch form. The work is in `steps`."""

import dataclasses
import json
import types
import typing
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import dagster as dg

from rlqual.evidence.records import PHASES
from rlqual.gates.table import GATE_NAMES
from rlqual.pipelines.folders import read_header
from rlqual.pipelines.standing import ledger, metadata
from rlqual.pipelines.standing.steps import PACKET, QUALIFIED, SIGNED, Steps, explained
from rlqual.receipts import RECEIPT
from rlqual.recipe.schema import Arm
from rlqual.report.markdown import escape
from rlqual.report.phrases import line, listed

GROUP = "rlqual"
GATES = dg.AssetKey([GROUP, "gates"])

Results = Iterator[dg.MaterializeResult | dg.AssetCheckResult]  # type: ignore[type-arg]

_PHASES = {
    "continuous": "Every update without a stop, then the held-out prompts.",
    "split": "The first updates again in new workers, then a checkpoint.",
    "resume": "The other updates from that checkpoint, then the held-out prompts and an export.",
}
_FREE = "set"
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def qualification_assets(partitions: dg.StaticPartitionsDefinition, pool: str) -> list[dg.AssetsDefinition]:
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):  # checks by partition
        assets = [_packet(partitions)]
        for phase in PHASES:
            assets.append(_phase(phase, assets[-1].key, partitions, pool))
        return [*assets, _gates(assets[-1].key, partitions), _receipt(partitions), _qualified(partitions)]


def _packet(partitions: dg.StaticPartitionsDefinition) -> dg.AssetsDefinition:
    @dg.asset(key=PACKET, group_name=GROUP, partitions_def=partitions, config_schema=_launch_form())
    def packet(context: dg.AssetExecutionContext, rlqual_steps: dg.ResourceParam[Steps]) -> Results:
        """A run folder with the checked recipe, its frozen packet and the digests of its inputs."""
        with explained():
            folder = rlqual_steps.begin(context, _as_overrides(context.op_execution_context.op_config))
        yield dg.MaterializeResult(metadata=metadata.of_packet(folder) | rlqual_steps.about(context, folder))

    return packet


def _phase(name: str, after: dg.AssetKey, partitions: dg.StaticPartitionsDefinition, pool: str) -> dg.AssetsDefinition:
    @dg.asset(
        key=[GROUP, name],
        deps=[after],
        description=_PHASES[name],
        group_name=GROUP,
        partitions_def=partitions,
        pool=pool,
        op_tags={"dagster/priority": PHASES.index(name)},  # runs that have begun finish first
    )
    def phase(context: dg.AssetExecutionContext, rlqual_steps: dg.ResourceParam[Steps]) -> Results:
        with explained():
            folder = rlqual_steps.folder(context)
            broken = rlqual_steps.run_phase(context, folder, name)
        yield dg.MaterializeResult(metadata=metadata.of_phase(folder, name) | rlqual_steps.about(context, folder))
        if broken and _goes_on_after_a_failure(context):  # a retry "from failure" then starts here
            raise dg.Failure(f"The {name} phase broke off. {listed(broken, separator=' ')}", allow_retries=False)

    return phase


def _gates(after: dg.AssetKey, partitions: dg.StaticPartitionsDefinition) -> dg.AssetsDefinition:
    checks = [metadata.check_spec(GATES, gate, partitions) for gate in GATE_NAMES]
    about = "Every gate's result from the saved evidence, each as a check over all arms."
    spec = dg.AssetSpec(GATES, deps=[after], description=about, group_name=GROUP, partitions_def=partitions)

    # Only an asset that can be subset may leave a check unevaluated.
    @dg.multi_asset(name=GATES.to_python_identifier(), specs=[spec], check_specs=checks, can_subset=True)
    def gates(context: dg.AssetExecutionContext, rlqual_steps: dg.ResourceParam[Steps]) -> Results:
        with explained():
            folder = rlqual_steps.folder(context)
            judgement, name = rlqual_steps.audit(folder), read_header(folder).name
        run = rlqual_steps.about(context, folder)
        for warning in judgement.warnings:
            context.log.warning(line(f"{warning.about}: {warning.text}"))
        if GATES in context.selected_asset_keys:
            yield dg.MaterializeResult(asset_key=GATES, metadata=metadata.of_gates(name, judgement) | run)
        for gate, check in zip(GATE_NAMES, checks, strict=True):
            if check.key in context.selected_asset_check_keys:
                yield from filter(None, [metadata.gate_check(check.key, gate, judgement, run)])

    return gates


def _receipt(partitions: dg.StaticPartitionsDefinition) -> dg.AssetsDefinition:
    about = "The signature is trusted, every file matches it, and the verdict is `qualified`."
    check = dg.AssetCheckSpec("verified", asset=SIGNED, partitions_def=partitions, blocking=True, description=about)

    @dg.asset(key=SIGNED, deps=[GATES], group_name=GROUP, partitions_def=partitions, check_specs=[check])
    def receipt(context: dg.AssetExecutionContext, rlqual_steps: dg.ResourceParam[Steps]) -> Results:
        """The reports and the signed receipt. Rejected and broken runs get them too."""
        with explained():
            folder = rlqual_steps.folder(context)
            judgement = rlqual_steps.sign(context, folder)
            verification = rlqual_steps.verify(folder)
        told = metadata.of_verdict(judgement) | rlqual_steps.about(context, folder)
        if not verification.accepted:
            told.setdefault("cause", line(listed(verification.problems, 4, "; ")))
        files = {"receipt": folder.path / RECEIPT, "report": folder.path / "report.html"}
        links = {name: dg.MetadataValue.path(path) for name, path in files.items()}
        verified = dg.AssetCheckResult(
            passed=verification.accepted,
            description=escape(told.get("cause") or f"{verification.files} files match the signature."),
            metadata=told | {"key": verification.key_id or "not trusted"},
        )
        yield dg.MaterializeResult(metadata=told | links, check_results=[verified])
        if not verification.accepted:  # the check alone would end the run's log with no word of the cause
            raise dg.Failure(f"The verdict is {told['verdict']}. {told['cause']}", told, allow_retries=False)

    return receipt


def _qualified(partitions: dg.StaticPartitionsDefinition) -> dg.AssetsDefinition:
    @dg.asset(key=QUALIFIED, deps=[SIGNED], group_name=GROUP, partitions_def=partitions, output_required=False)
    def qualified(context: dg.AssetExecutionContext, rlqual_steps: dg.ResourceParam[Steps]) -> Results:
        """A verified receipt speaks for this partition as it is now. Let the real job depend on this asset."""
        with explained():
            folder = rlqual_steps.folder(context)
            verification, origin = rlqual_steps.verify(folder), ledger.origin_of(folder)
            if not verification.accepted or origin is None:
                refusal = line(f"Refused: {listed(verification.problems, 4, '; ')}")
                raise dg.Failure(refusal, rlqual_steps.about(context, folder), allow_retries=False)
            changes = rlqual_steps.changes_since(context.partition_key, origin, overrides=())
        if changes and origin.overrides:
            context.log.warning("The run qualified with overrides, so it does not speak for the partition itself.")
        elif changes:
            raise dg.Failure(f"Refused: changed since the run began: {listed(changes)}.", allow_retries=False)
        else:
            verdict = metadata.of_verdict(rlqual_steps.audit(folder))
            receipt = {"receipt": dg.MetadataValue.path(folder.path / RECEIPT), "key": verification.key_id}
            yield dg.MaterializeResult(metadata=verdict | receipt | rlqual_steps.about(context, folder))

    return qualified


def _goes_on_after_a_failure(context: dg.AssetExecutionContext) -> bool:
    """Whether the executor still runs the later steps, and so the receipt, if this one fails after its output."""
    step = context.get_step_execution_context()
    return not getattr(getattr(step, "step_dependency_config", None), "require_upstream_step_success", True)


def _launch_form() -> dict[str, dg.Field]:
    """A recipe's keys as a typed form. None has a default: a key that is left out keeps the recipe's value."""
    free = "KEY=VALUE, as `rlqual run --set` takes them, such as arms.rltt.model.loops=2. They apply last."
    return {**_form_fields(Arm, ""), _FREE: dg.Field([str], is_required=False, description=free)}


def _as_overrides(config: Mapping[str, Any] | None) -> list[str]:
    """A filled form, as `--set` would take it."""
    config = config or {}
    typed = _dotted({key: value for key, value in config.items() if key != _FREE}, "")
    return [*typed, *config.get(_FREE, [])]


def _dotted(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value, ensure_ascii=False)}"


def _form_fields(section: Any, prefix: str) -> dict[str, dg.Field]:
    hints = typing.get_type_hints(section)
    return {
        key.name: dg.Field(
            _config_type(hints[key.name], prefix + key.name),
            is_required=False,
            description=", ".join(f"{_LIMITS[limit]} {bound}" for limit, bound in key.metadata.items()) or None,
        )
        for key in dataclasses.fields(section)
    }


def _config_type(kind: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return dg.Shape(_form_fields(kind, f"{name}_"))
    if origin is typing.Literal:
        return dg.Enum(f"rlqual_{name}", [dg.EnumValue(choice) for choice in arguments])
    if origin in (types.UnionType, typing.Union):
        return dg.Noneable(_config_type(arguments[0], name)) if arguments[1:] == (type(None),) else dg.Any
    if origin is tuple:
        return dg.Array(_config_type(arguments[0], name))
    return dg.Permissive() if origin is dict else kind
