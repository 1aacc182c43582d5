"""Does once what every command would do: import the code, and read AWS's models of its services."""

import botocore.loaders
import botocore.session

from imagenet18.cli.app import COMMANDS, build_app
from imagenet18.providers.aws import provider, search  # noqa: F401
from imagenet18.remote import ssh  # noqa: F401
from imagenet18.views import live  # noqa: F401

build_app(set(COMMANDS))
_loader = botocore.loaders.create_loader()
botocore.session.create_loader = lambda *_: _loader
for _service in ("ec2", "s3", "iam", "sts", "ssm", "service-quotas", "pricing"):
    botocore.session.Session().create_client(
        _service, "us-east-1", None, True, None, None, "a", "b"
    )
