"""Selection of the recipe for a fix and a client, and its rendering with Jinja."""

import json
import re
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
lazy import jinja2

from cachebill.core.call import AGENTS
from cachebill.optimizer.fixes import FixAction, FixCode
from cachebill.optimizer.recipes.clients import Client, Language, load_clients, load_data_file
from cachebill.optimizer.recipes.variables import build_variables
from cachebill.optimizer.workloads import Workload
from cachebill.replay.policies import Policy


class Recipe(Struct, frozen=True):
    snippet: str
    note: str = ""
    """Sentences for the summary: where the snippet goes, or what the client cannot express."""


class _RecipeTemplate(Struct, frozen=True, forbid_unknown_fields=True):
    fixes: tuple[FixCode, ...]
    code: str
    clients: tuple[str, ...] = ()
    """Empty for every client but the coding agents."""
    when: str = ""
    """A Jinja expression of the variables. Empty if the recipe always applies."""
    function: str = ""
    """The function that `code` defines, for the client's hook to call on each request."""
    note: str = ""


class _RecipeFile(Struct, frozen=True, forbid_unknown_fields=True):
    recipes: tuple[_RecipeTemplate, ...]
    default_hook: str = ""
    fragments: dict[str, str] = {}
    """Templates that a recipe can include."""


class _Renderer:
    """Renders the recipes of one client: those for its own settings first, and then those of its language."""

    def __init__(self, client: Client) -> None:
        settings, language = _load_recipe_file("settings"), _load_recipe_file(client.language)
        self._recipes = [
            recipe
            for recipe in settings.recipes + language.recipes
            if client.name in recipe.clients or not (recipe.clients or client.name in AGENTS)
        ]
        fragments = {**settings.fragments, **language.fragments, "hook": client.hook or language.default_hook}
        self._environment = jinja2.Environment(
            loader=jinja2.DictLoader(fragments),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
            optimized=False,  # Constant folding takes longer than the one rendering that a template gets.
        )
        self._environment.filters |= {
            "json": json.dumps,
            "javascript": _format_javascript,
            "camel_case": _to_camel_case,
        }
        self._compile = cache(self._environment.from_string)
        self._compile_expression = cache(self._environment.compile_expression)

    def render_recipe(self, code: FixCode, variables: dict[str, Any]) -> Recipe:
        """Return the first recipe for `code` whose condition holds, or an empty one if the fix needs no code."""
        for recipe in self._recipes:
            if code in recipe.fixes and (not recipe.when or self._compile_expression(recipe.when)(variables)):
                sources = [recipe.code, '{% include "hook" %}'] if recipe.function else [recipe.code]
                parts = [
                    self._compile(source).render(variables, function=recipe.function).strip() for source in sources
                ]
                note = recipe.note and self._compile(recipe.note).render(variables)
                return Recipe("\n\n".join(parts), " ".join(note.split()))
        return Recipe("")


def render_recipe(action: FixAction, workload: Workload, final_policy: Policy, client_name: str = "") -> Recipe:
    """Return the recipe for `action` in the client `client_name` or, without one, in the client that the log shows.

    `final_policy` is that of `workload` after all its fixes, so that they can be pasted in any order.
    """
    clients, api = load_clients(), _select_api(workload)
    # An agent's calls are not the user's code, whatever `client_name` says.
    name = workload.client if workload.client in AGENTS else client_name or workload.framework
    if name in AGENTS and name not in clients:
        return Recipe("")
    client = clients.get(name, clients[Language.PYTHON])
    note, needs_cache_control = "", workload.cache_model.marks_last_block and api in ("chat", "responses")
    is_unsupported = api not in client.formats or (needs_cache_control and client.drops_cache_control)
    if is_unsupported and name not in AGENTS:
        # An SDK's name selects its language for the log's other providers, which needs no note.
        sdk = clients[client.language]
        note = f"There is no recipe for this model and API in {client.title}: the code is for {sdk.title}."
        note, client = note if client.hook else "", sdk
    variables = build_variables(action, workload, final_policy, client, api)
    recipe = _get_renderer(client.name).render_recipe(action.code, variables)
    return Recipe(recipe.snippet, f"{recipe.note} {note}".strip())


def _select_api(workload: Workload) -> str:
    """Return the API of `workload` or, if the log names none that has recipes, the likeliest."""
    if workload.endpoint.api in load_clients()[Language.PYTHON].formats:
        return workload.endpoint.api
    if workload.cache_model.marks_last_block:
        return "converse" if workload.endpoint.provider == "aws" else "anthropic"
    return "responses" if workload.cache_model.has_implicit_mode else "chat"


@cache
def _get_renderer(client_name: str) -> _Renderer:
    return _Renderer(load_clients()[client_name])


@cache
def _load_recipe_file(name: str) -> _RecipeFile:
    return msgspec.convert(load_data_file(name), _RecipeFile)


def _format_javascript(value: object) -> str:
    """Return a JSON scalar, or an object whose keys are identifiers, as a JavaScript literal."""
    if not isinstance(value, dict):
        return json.dumps(value)
    return f"{{ {', '.join(f'{key}: {_format_javascript(item)}' for key, item in value.items())} }}"


def _to_camel_case(name: str) -> str:
    return re.sub(r"_(\w)", lambda match: match[1].upper(), name)
