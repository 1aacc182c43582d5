"""The table of providers. A provider runs a whole job, and no other code asks which one it has."""

from collections.abc import Collection, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, cast

from imagenet18.errors import Error, UsageError

if TYPE_CHECKING:
    from imagenet18.plan.options import Options
    from imagenet18.providers.base import Cloud, Provider

# Each provider's name, and its class as MODULE:NAME.
PROVIDERS = {
    "aws": "aws.provider:AwsProvider",
    "ssh": "ssh:SshProvider",
    "slurm": "slurm.provider:SlurmProvider",
    "kubernetes": "kubernetes.provider:KubernetesProvider",
    "local": "local:LocalProvider",
}
DEFAULT = "aws"
# Options that choose the provider, if it is left out.
IMPLIED_BY = {
    "hosts": "ssh",
    "login": "slurm",
    "partition": "slurm",
    "image": "kubernetes",
    "iam_policy": "aws",
    "rbac_role": "kubernetes",
}
RENTING = ("aws",)  # those that take the options for rented machines
FOR_PACKING = "aws"  # where `data prepare --on-aws` rents its machine
FALLBACK = "local"  # for a damaged record, which may still have processes on this computer


def provider_class(name: str) -> "type[Provider]":
    if name not in PROVIDERS:
        raise Error(f"there is no provider {name!r}", "upgrade imagenet18")
    found: type[Provider] = resolve_name(f"{__name__}.{PROVIDERS[name]}")
    return found


def choose_provider(values: Mapping[str, Any], typed: Collection[str]) -> str:
    """Returns the provider that options name or imply. Those `typed` win over the config's."""
    flags = {name: values.get(name, True) for name in typed}
    for given in (flags, values):
        if given.get("provider"):
            return str(given["provider"])
        implied = {IMPLIED_BY[name]: name for name in IMPLIED_BY if given.get(name) is not None}
        if len(implied) > 1:
            reasons = [f"{name} implies {provider}" for provider, name in implied.items()]
            raise UsageError(", and ".join(reasons), "choose one with --provider")
        if implied:
            return next(iter(implied))
    return DEFAULT


def load_options(values: Mapping[str, Any]) -> "Options":
    """Builds the options of the provider that `values` name or imply."""
    name = choose_provider(values, typed=())
    kind = provider_class(name).options_type
    unused = [] if name in RENTING else kind.for_rented_machines()
    return kind.of({**values, **dict.fromkeys(unused), "provider": name})


def get_provider(options: "Options") -> "Provider":
    return provider_class(options.provider)(options)


def provider_like(name: str, options: "Options") -> "Provider":
    """Returns another provider, with those of these options that it takes."""
    return get_provider(load_options(options.values() | {"provider": name}))


def clouds(options: "Options") -> list["Cloud"]:
    return [cast("Cloud", provider_like(name, options)) for name in RENTING]
