"""Turns what the user wrote, such as `"flash_3,fp8", min_seq=0`, into loaded adapters with their options."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch.compiler import is_dynamo_compiling

from attention_dispatch import registry
from attention_dispatch.compat.tracing import constant, fixed
from attention_dispatch.errors import AttentionError, InvalidArguments, ProviderUnavailable
from attention_dispatch.request import Adapter, Prepared, Request, Result
from attention_dispatch.utils.text import normalise_name, suggest

OptionPairs = tuple[tuple[str, Any], ...]


class Step(NamedTuple):
    """One provider of a chain. If it has a `problem`, it declines every call with that."""

    name: str
    adapter: Adapter[Request, Result]
    options: Any
    problem: str | None
    transformable: bool
    bundled: bool
    linear: Adapter[Any, Any] | None
    planned: bool

    def prepare(self, request: Request) -> Prepared | None:
        """The provider's plan for all calls like this one, if it makes any."""
        plan = getattr(self.adapter, "plan", None) if self.planned else None
        return None if plan is None else plan(request, self.options)


@dataclass(eq=False)
class Chain:
    """`first` names the first usable step. `provider` and `options` are enough to build the chain again.

    Registering one of its providers anew changes it in place. That reaches all who hold it: the blocks of
    every thread, bound functions, and the guards of compiled graphs.
    """

    first: str
    steps: tuple[Step, ...]
    provider: str
    options: OptionPairs


class _DefaultSteps(ModuleType):
    """Each provider with its default options, as an attribute. torch.compile reads a module's for real."""

    def __getattr__(self, name: str) -> Step:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _default_steps:
            _default_steps[name] = _step(registry.load(name), {})
        return _default_steps[name]


_CACHE_SIZE = 256
_chains: dict[tuple[str, OptionPairs], Chain] = {}
_default_steps: dict[str, Step] = {}
registry.dependent_caches += [_chains, _default_steps]
_in_use: WeakValueDictionary[int, Chain] = WeakValueDictionary()
_traced_steps = _DefaultSteps("attention_dispatch_steps")
_traced_chains = ModuleType("attention_dispatch_chains")


def default_step(name: str) -> Step:
    """The provider of this canonical name, with its default options."""
    if is_dynamo_compiling() or name not in _default_steps:
        return getattr(_traced_steps, name)
    return _default_steps[name]


def resolve(provider: str, options: Mapping[str, Any] | None = None) -> Chain:
    """Check a name or chain and its options, and load it. Cached, and traceable by torch.compile."""
    pairs = tuple(options.items()) if options else ()
    if is_dynamo_compiling():
        pairs = tuple((name, fixed(value)) for name, value in pairs)
        return published(_build_while_tracing(provider, pairs))
    try:
        return _chains[provider, pairs]
    except TypeError:  # An option's value is unhashable.
        return _build(provider, pairs)
    except KeyError:
        pass
    if len(_chains) >= _CACHE_SIZE:
        _chains.clear()
    chain = _chains[provider, pairs] = _build(provider, pairs)
    return chain


def publish(chain: Chain) -> str:
    """Only plain values can be handed back to a trace, so leave the chain where `published` finds it."""
    key = "chain_" + repr((chain.provider, chain.options)).encode().hex()
    setattr(_traced_chains, key, chain)
    return key


def published(key: str) -> Chain:
    return getattr(_traced_chains, key)


@constant
def _build_while_tracing(provider: str, pairs: OptionPairs) -> str:
    return publish(_build(provider, pairs))


def _build(provider: str, pairs: OptionPairs) -> Chain:
    parts = [part for part in provider.split(",") if part.strip()] if isinstance(provider, str) else []
    providers = [registry.load(name) for name in parts or [provider]]
    if all(each.problem and not each.bundled for each in providers):
        raise ProviderUnavailable("\n".join(f"{each.name!r} {_unusable(each)}" for each in providers))
    options = {normalise_name(str(name)): value for name, value in pairs}
    spelled = ",".join(each.name for each in providers)
    # Without its adapter a provider's options are unknown, so any name might be one of them.
    if all(each.adapter is not None for each in providers):
        declared = [name for each in providers for name in _option_names(each)]
        for name in options:
            if name not in declared:
                fix = suggest(name, dict.fromkeys(declared)) if declared else "it takes none"
                raise InvalidArguments(f"provider {spelled!r} has no option {name!r}; {fix}")
    steps = tuple(_step(each, options) for each in providers)
    chain = Chain(_first_usable(steps), steps, spelled, tuple(options.items()))
    _in_use[id(chain)] = chain
    return chain


def _first_usable(steps: tuple[Step, ...]) -> str:
    return next((step.name for step in steps if step.problem is None), steps[0].name)


def _reload(name: str) -> None:
    """Where the new adapter can't be loaded, or refuses the chain's options, it declines with that reason."""
    for reference in _in_use.valuerefs():  # A copy, as another thread may be building a chain.
        chain = reference()
        if chain is None or all(step.name != name for step in chain.steps):
            continue
        try:
            steps = _build(chain.provider, chain.options).steps
        except AttentionError as error:
            problem = f"it was replaced, and now {error}"
            steps = tuple(x._replace(problem=problem) if x.name == name else x for x in chain.steps)
        chain.first, chain.steps = _first_usable(steps), steps


registry.reloaders.append(_reload)


def _option_names(provider: registry.Provider) -> list[str]:
    model = getattr(provider.adapter, "Options", None)
    return list(model.model_fields) if model else []


def _step(provider: registry.Provider, options: Mapping[str, Any]) -> Step:
    from attention_dispatch.scope.settings import validate  # Late: pydantic is slow to import.

    model = getattr(provider.adapter, "Options", None)
    own = {name: options[name] for name in _option_names(provider) if name in options}
    validated = validate(model, own) if model else None
    problem = _unusable(provider) if provider.problem else None
    facts = provider.transformable, provider.bundled, provider.linear, provider.planned
    return Step(provider.name, provider.adapter, validated, problem, *facts)


def _unusable(provider: registry.Provider) -> str:
    fix = f"; install it with: {provider.install}" if provider.install else ""
    return f"can't be loaded ({provider.problem}){fix}"
