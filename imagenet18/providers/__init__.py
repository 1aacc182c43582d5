"""The table of providers. A provider runs a whole job, and no other code asks which one it has."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from imagenet18.errors import Error

if TYPE_CHECKING:
    from imagenet18.plan.options import Options
    from imagenet18.providers.base import Provider

# Each provider's name, and its class as MODULE:NAME. The first is the default.
PROVIDERS = {
    "aws": "aws.provider:AwsProvider",
    "ssh": "ssh:SshProvider",
    "slurm": "slurm.provider:SlurmProvider",
    "kubernetes": "kubernetes.provider:KubernetesProvider",
    "local": "local:LocalProvider",
}
# Options that choose the provider, if it is left out.
_IMPLIED_BY = {"hosts": "ssh", "login": "slurm", "partition": "slurm", "image": "kubernetes"}
FOR_PACKING = "aws"  # where `data prepare --on-aws` rents its machine
FALLBACK = "local"  # for a damaged record, which may still have processes on this computer


def provider_class(name: str) -> "type[Provider]":
    if name not in PROVIDERS:
        raise Error(f"there is no provider {name!r}", "upgrade imagenet18")
    found: type[Provider] = resolve_name(f"{__name__}.{PROVIDERS[name]}")
    return found


def load_options(values: Mapping[str, Any]) -> "Options":
    """Builds the options of the provider that `values` name or imply."""
    implied = (name for option, name in _IMPLIED_BY.items() if values.get(option))
    name = values.get("provider") or next(implied, next(iter(PROVIDERS)))
    return provider_class(name).options_type.of({**values, "provider": name})


def get_provider(options: "Options") -> "Provider":
    return provider_class(options.provider)(options)


def providers_with(capability: type, options: "Options") -> list[Any]:
    """Returns every provider that has an optional protocol, each with these options."""
    names = [name for name in PROVIDERS if issubclass(provider_class(name), capability)]
    return [get_provider(load_options(options.values() | {"provider": name})) for name in names]
