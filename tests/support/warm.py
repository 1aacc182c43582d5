"""Does once what every command would do: import the code, and read AWS's models of its services."""

import gc

import boto3
import botocore.loaders
import botocore.session
from botocore.client import ClientCreator
from pydantic import TypeAdapter

from imagenet18.cli.app import COMMANDS, build_app
from imagenet18.providers.aws import checks, provider, search  # noqa: F401
from imagenet18.remote import paramiko_client  # noqa: F401
from imagenet18.views import live  # noqa: F401

build_app(set(COMMANDS))
TypeAdapter(int)  # typer loads pydantic when it reads its first option
_loader = botocore.loaders.create_loader()
botocore.session.create_loader = lambda *_: _loader
_methods, _make_methods = {}, ClientCreator._create_methods


def _remembered_methods(creator, model):
    if model.service_name not in _methods:
        _methods[model.service_name] = _make_methods(creator, model)
    return dict(_methods[model.service_name])


ClientCreator._create_methods = _remembered_methods
for _service in ("ec2", "s3", "iam", "sts", "ssm", "service-quotas", "pricing"):
    boto3.Session("key", "secret").client(_service, "us-east-1")
gc.freeze()  # or each fork's collector would touch, and so copy, every page
