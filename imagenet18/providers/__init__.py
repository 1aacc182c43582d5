"""Ways to get nodes. Providers differ in nothing else."""

from importlib import import_module

from imagenet18.plan.options import Options
from imagenet18.providers.base import Provider

_MODULES = {"aws": "aws.provider", "ssh": "ssh", "local": "local"}


def get_provider(options: Options) -> Provider:
    module = import_module(f"{__name__}.{_MODULES[options.provider]}")
    provider: Provider = getattr(module, f"{options.provider.capitalize()}Provider")(options)
    return provider
