"""The resolved recipe that a run folder holds. It was validated as it was loaded, so this needs no pydantic."""

from typing import Any

from rlqual.errors import InputError
from rlqual.evidence.codec import from_json
from rlqual.recipe.schema import Recipe


def recipe_from_json(document: dict[str, Any]) -> Recipe:
    try:
        return from_json(document, Recipe)
    except ValueError as error:
        raise InputError(f"run.json does not hold a resolved recipe ({error}). Start a new run.") from None
