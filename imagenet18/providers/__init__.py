"""Ways to get nodes. Providers differ in nothing else."""

from importlib import import_module

from imagenet18.providers.base import Provider


def get_provider(name: str) -> Provider:
    module = import_module(f"{__name__}.{name}")
    provider: Provider = getattr(module, f"{name.capitalize()}Provider")()
    return provider
