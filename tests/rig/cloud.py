"""An AWS account: moto behind a strict layer that checks permissions and injects faults.

It also plays the address-lookup service and each instance's metadata service.
"""

import io
import json
import logging
import os
import random
import re
import socket
import threading
from collections import Counter
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from urllib.parse import unquote

os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"  # read when moto is imported

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError
from moto import backends
from moto.core import responses
from moto.core.parse import EC2QueryParser
from moto.core.serialize import EC2Serializer
from moto.core.utils import get_service_model
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from imagenet18.providers.aws.config import IMAGE_PARAMETER, AwsOptions
from imagenet18.providers.aws.iam import iam_policy
from tests.rig.ec2 import IMAGE, REGIONS, StrictEc2
from tests.rig.kms import Kms
from tests.rig.markets import Markets
from tests.rig.refusal import Refusal

logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
_SERVICES = list(backends.list_of_moto_modules())
backends.list_of_moto_modules = lambda: _SERVICES  # or moto walks its own folder at every request
# It would also inspect its handler's class at every request.
responses.method_names_from_class = cache(responses.method_names_from_class)
MOTO = DomainDispatcherApplication(create_backend_app)
RIG, USER = "RIG", "USER"  # access keys; an instance's is its id


@dataclass
class Call:
    caller: str
    service: str
    operation: str
    resource: str
    occurrence: int
    paging: bool

    @property
    def name(self):
        return f"{self.service}:{self.operation}"


@cache
def _session():
    return boto3.Session(RIG, "secret")


class Cloud:
    def __init__(self, folder, show=()):
        self.folder, self.show = folder, show
        self.account = str(random.SystemRandom().randrange(10**11, 10**12))
        self.ec2, self.markets, self.kms = StrictEc2(self), Markets(), Kms(self)
        self.calls, self.denied, self._seen = [], [], Counter()
        self.policy = iam_policy(AwsOptions(data="s3://data-*"))
        self.interfere = lambda call, perform: (
            perform()
        )  # may raise Refusal, or return None to hang up
        self._policies_of, self._iam_changes = cache(self._read_policies), 0
        self.caller_address = "203.0.113.7"
        self.spot_notices, self.notices_read = set(), set()  # instance ids
        self._clients, self._closed, self._lock = {}, threading.Event(), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self._threads = [
            threading.Thread(target=self._server.serve_forever, args=(0.05,)),
            threading.Thread(target=self._tick),
        ]
        for thread in self._threads:
            thread.start()
        self.add_a_way_out(REGIONS[0])

    def close(self):
        self._closed.set()
        self._server.shutdown()
        for thread in self._threads:
            thread.join()
        sandboxes = [
            instance.sandbox for instance in self.ec2.instances.values() if instance.sandbox
        ]
        for sandbox in sandboxes:
            sandbox.kill()
        assert not any(sandbox.strangers for sandbox in sandboxes)

    def sign_in(self, cli):
        """Gives a command line this account's credentials, and the way to its machines' port."""
        cli.env |= self._credentials(USER) | {"IMAGENET18_ADDRESS_URL": f"{self.url}/address"}
        (cli.folder / ".ssh").mkdir(exist_ok=True)
        (cli.folder / ".ssh/config").write_text(f"Host 127.* !127.0.0.1\n  Port {self.ec2.port}\n")
        return cli

    def node_env(self, instance):
        metadata = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"{self.url}/metadata/{instance.id}"}
        return self._credentials(instance.id) | metadata

    def moto(self, service, region=REGIONS[0]):
        """A client that goes round the strict layer."""
        with self._lock:
            if (service, region) not in self._clients:
                config = Config(retries={"total_max_attempts": 1})
                self._clients[service, region] = _session().client(
                    service, region, endpoint_url=self.url, config=config
                )
        return self._clients[service, region]

    def role_of(self, profile):
        try:
            roles = self.moto("iam").get_instance_profile(InstanceProfileName=profile)[
                "InstanceProfile"
            ]["Roles"]
        except ClientError:
            return None
        return roles[0]["RoleName"] if roles else None

    def permits(self, caller, needed, context):
        """Whether IAM allows each action on its resource. `context` has the condition keys.

        The user has the policy that `doctor` prints, and a node has only its profile's.
        """
        documents = [self.policy]
        if caller != USER:
            profile = self.ec2.instances[caller].request["IamInstanceProfile"]["Name"]
            documents = self._policies_of(profile, self._iam_changes)
        statements = [statement for document in documents for statement in document["Statement"]]
        return all(
            {s["Effect"] for s in statements if _covers(s, action, resource, context)} == {"Allow"}
            for action, resource in needed
        )

    def leftovers(self):
        """All that runs have left, but for the bucket and the profile."""
        groups = self.moto("ec2").describe_security_groups()["SecurityGroups"]
        roles = [role["RoleName"] for role in self.moto("iam").list_roles()["Roles"]]
        return [
            *(instance.id for instance in self.ec2.alive()),
            *self.ec2.placement_groups,
            *(
                group["GroupName"]
                for group in groups
                if group["GroupName"].startswith("imagenet18")
            ),
            *(
                name
                for role in roles
                if role == "imagenet18-node"
                for name in self._policy_names(role)
            ),
        ]

    def stored(self):
        bucket = f"imagenet18-{self.account}-{REGIONS[0]}"
        return [
            each["Key"]
            for each in self.moto("s3").list_objects_v2(Bucket=bucket).get("Contents", [])
        ]

    def _credentials(self, key):
        secret = {"AWS_SECRET_ACCESS_KEY": f"secret-of-{key}", "AWS_DEFAULT_REGION": REGIONS[0]}
        return {"AWS_ENDPOINT_URL": self.url, "AWS_ACCESS_KEY_ID": key, **secret}

    def _read_policies(self, profile, _iam_changes):
        """Cached until IAM changes, since each request of a node would cost three more."""
        role, read = self.role_of(profile), self.moto("iam").get_role_policy
        return [
            read(RoleName=role, PolicyName=name)["PolicyDocument"]
            for name in self._policy_names(role)
        ]

    def _policy_names(self, role):
        return self.moto("iam").list_role_policies(RoleName=role)["PolicyNames"]

    def add_a_way_out(self, region):
        ec2 = self.moto("ec2", region)
        (table,) = ec2.describe_route_tables()["RouteTables"]
        gateway = ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
        ec2.attach_internet_gateway(InternetGatewayId=gateway, VpcId=table["VpcId"])
        ec2.create_route(
            RouteTableId=table["RouteTableId"], DestinationCidrBlock="0.0.0.0/0", GatewayId=gateway
        )

    def _tick(self):
        while not self._closed.wait(0.05):
            self.ec2.tick()

    def _serve(self, environ, start_response):
        environ["HTTP_X_MOTO_ACCOUNT_ID"] = self.account
        request = Request(environ)
        scope = re.search(
            r"Credential=([^/]+)/\d+/([^/]+)/([^/]+)", request.headers.get("Authorization", "")
        )
        if scope and scope[1] == RIG and scope[3] == "iam":
            request.get_data()  # which keeps it for moto
            return self._ask_moto(request, "iam", _action(request)[0])(environ, start_response)
        if scope and scope[1] == RIG:
            return MOTO(environ, start_response)
        response = (
            self._answer(request, *scope.groups()) if scope else self._answer_plainly(request)
        )
        if response is None:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        return (response or Response())(environ, start_response)

    def _answer_plainly(self, request):
        if request.path == "/address":
            return Response(f"{self.caller_address}\n")
        if request.method == "PUT":
            return Response("a-token")
        if request.headers.get("X-aws-ec2-metadata-token") != "a-token":
            return Response(status=401)
        if (instance := request.path.split("/")[2]) not in self.spot_notices:
            return Response(status=404)
        self.notices_read.add(instance)
        return Response('{"action": "terminate"}')

    def _answer(self, request, caller, region, service):
        body = request.get_data()
        operation, resource = _s3_action(request) if service == "s3" else _action(request)
        with self._lock:
            self._seen[caller, service, operation] += 1
            call = Call(
                caller,
                service,
                operation,
                resource,
                self._seen[caller, service, operation],
                b"NextToken" in body[:9999],
            )
            self.calls.append(call)
        try:
            if not self._is_allowed(call, request):
                self.denied.append(call)
                raise Refusal(
                    "UnauthorizedOperation" if service == "ec2" else "AccessDenied", status=403
                )
            return self.interfere(call, lambda: self._perform(call, region, request))
        except Refusal as refusal:
            return _refusal(service, refusal)

    def _perform(self, call, region, request):
        if call.service in ("ssm", "servicequotas", "pricing", "kms"):
            answer = self._answer_in_json(call, region, request.get_json(force=True))
            return Response(json.dumps(answer))
        owners = (self.ec2, self.markets, self.kms)
        owner = next((each for each in owners if hasattr(each, call.operation)), None)
        if call.service == "ec2" and owner:
            model = get_service_model("ec2").operation_model(call.operation)
            parameters = EC2QueryParser(model).parse(
                {"values": request.values, "headers": request.headers, "body": b""}
            )
            try:
                with self.ec2.lock:
                    result = getattr(owner, call.operation)(region, dict(parameters))
                    if call.operation == "RunInstances" and not self.kms.allows_a_volume(USER):
                        for each in result["Instances"]:  # EC2 tries the key only afterwards
                            instance = self.ec2.instances[each["InstanceId"]]
                            self.ec2.end(instance, "Client.InternalError")
            except ClientError as error:
                raise Refusal(error.response["Error"]["Code"]) from error
            return Response(EC2Serializer(model).serialize(result)["body"])
        response = self._ask_moto(request, call.service, call.operation)
        if call.caller != USER and call.operation == "GetObject" and response.status_code == 404:
            raise Refusal(
                "AccessDenied", status=403
            )  # as S3 may tell a role that lists only a prefix
        return response

    def _ask_moto(self, request, service, operation):
        environ = request.environ | {"wsgi.input": io.BytesIO(request.get_data())}
        response = Response.from_app(MOTO, environ, buffered=True)
        response.headers.remove("Date")  # the server adds its own
        if service == "iam" and not operation.startswith(("Get", "List")):
            self._iam_changes += 1
        return response

    def _answer_in_json(self, call, region, request):
        if call.service == "ssm":
            if request["Name"] != IMAGE_PARAMETER:
                raise Refusal("ParameterNotFound")
            return {"Parameter": {"Value": IMAGE}}
        owner = self.kms if call.service == "kms" else self.markets
        return getattr(owner, call.operation)(region, request)

    def _is_allowed(self, call, request):
        needed = [(call.name, call.resource)]
        if "TagSpecification.1.ResourceType" in request.values:
            needed.append(("ec2:CreateTags", "*"))
        if (
            "IamInstanceProfile.Name" in request.values
            or call.operation == "AddRoleToInstanceProfile"
        ):
            needed.append(("iam:PassRole", "*"))
        context = {"s3:prefix": request.args.get("prefix", "")}
        context["ec2:CreateAction"] = str(call.operation == "CreateTags").lower()  # whether null
        allowed = self.permits(call.caller, needed, context)
        return allowed and (call.service != "s3" or self.kms.allows_s3(call, request))


def _covers(statement, action, resource, context):
    def matches(value, patterns):
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return any(fnmatchcase(value, pattern) for pattern in patterns)

    conditions = [pair for test in statement.get("Condition", {}).values() for pair in test.items()]
    return (
        matches(action, statement["Action"])
        and (resource == "*" or matches(resource, statement["Resource"]))
        and all(
            matches(context.get(key, ""), wanted)
            for key, wanted in conditions
            if key.startswith(("s3:", "kms:", "ec2:"))
        )
    )


def _action(request):
    return request.values.get("Action") or request.headers["X-Amz-Target"].rpartition(".")[2], "*"


def _s3_action(request):
    """The IAM action that a request needs, and its resource."""
    path, method = unquote(request.path).strip("/"), request.method
    if "/" in path:
        deletion = "AbortMultipartUpload" if "uploadId" in request.args else "DeleteObject"
        action = {"GET": "GetObject", "HEAD": "GetObject", "DELETE": deletion}.get(
            method, "PutObject"
        )
    elif method == "PUT":
        settings = {
            "publicAccessBlock": "PutBucketPublicAccessBlock",
            "lifecycle": "PutLifecycleConfiguration",
        }
        action = settings[next(iter(request.args))] if request.args else "CreateBucket"
    else:
        action = "GetEncryptionConfiguration" if "encryption" in request.args else "ListBucket"
    return action, f"arn:aws:s3:::{path}"


def _refusal(service, refusal):
    error = f"<Error><Code>{refusal.code}</Code><Message>{refusal.message}</Message></Error>"
    bodies = {
        "ec2": f"<Response><Errors>{error}</Errors></Response>",
        "s3": error,
        "iam": f"<ErrorResponse>{error}</ErrorResponse>",
        "sts": f"<ErrorResponse>{error}</ErrorResponse>",
    }
    in_json = json.dumps({"__type": refusal.code, "message": refusal.message})
    return Response(bodies.get(service, in_json), refusal.status)
