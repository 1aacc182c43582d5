"""KMS keys, and the rights that EBS and S3 need of whoever uses one through them.

A key has the default key policy, which leaves the decision to IAM. Operations are as in ec2.py.
"""

import uuid
from dataclasses import dataclass

from tests.rig.ec2 import REGIONS
from tests.rig.refusal import Refusal

_FOR_A_VOLUME = ("CreateGrant", "Decrypt", "GenerateDataKeyWithoutPlaintext", "ReEncryptTo")


@dataclass
class Key:
    arn: str
    alias: str
    manager: str
    state: str = "Enabled"

    @property
    def id(self):
        return self.arn.rpartition("/")[2]


class Kms:
    def __init__(self, cloud):
        self.cloud = cloud
        self.keys = []
        self.ebs_key = None  # the account's default, if it is not alias/aws/ebs
        self._bucket_keys = {}

    def create_key(self, alias):
        arn = f"arn:aws:kms:{REGIONS[0]}:{self.cloud.account}:key/{uuid.uuid4()}"
        self.keys.append(Key(arn, alias, "AWS" if alias.startswith("alias/aws/") else "CUSTOMER"))
        return self.keys[-1]

    def encrypt_bucket(self, bucket, name):
        """Sets a bucket's default key. S3 keeps `name` as it is given: an ARN, id or alias."""
        default = {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": name}
        self.cloud.moto("s3").put_bucket_encryption(
            Bucket=bucket,
            ServerSideEncryptionConfiguration={
                "Rules": [{"ApplyServerSideEncryptionByDefault": default}]
            },
        )
        self._bucket_keys[bucket] = self._find(name)

    def allows_a_volume(self, caller):
        return self._allows(caller, self.ebs_key, "ec2", _FOR_A_VOLUME)

    def allows_s3(self, call, request):
        key = self._bucket_keys.get(call.resource.removeprefix("arn:aws:s3:::").partition("/")[0])
        actions = []
        if call.operation == "PutObject":
            actions.append("GenerateDataKey")
        if (call.operation, request.method) == ("GetObject", "GET") or "partNumber" in request.args:
            actions.append("Decrypt")
        return self._allows(call.caller, key, "s3", actions)

    def GetEbsDefaultKmsKeyId(self, region, request):
        return {"KmsKeyId": self.ebs_key.arn if self.ebs_key else "alias/aws/ebs"}

    def DescribeKey(self, region, request):
        key = self._find(request["KeyId"])
        return {"KeyMetadata": {"Arn": key.arn, "KeyManager": key.manager, "KeyState": key.state}}

    def GenerateDataKeyWithoutPlaintext(self, region, request):
        assert request["DryRun"]
        enabled = self._find(request["KeyId"]).state == "Enabled"
        raise Refusal("DryRunOperationException" if enabled else "DisabledException")

    def _find(self, name):
        for key in self.keys:
            if name in (key.arn, key.id, key.alias):
                return key
        raise Refusal("NotFoundException")

    def _allows(self, caller, key, service, actions):
        if not (key and actions) or key.manager == "AWS":
            return True
        context = {
            "kms:ViaService": f"{service}.{REGIONS[0]}.amazonaws.com",
            "kms:GrantIsForAWSResource": "true",
        }
        needed = [(f"kms:{action}", key.arn) for action in actions]
        return key.state == "Enabled" and self.cloud.permits(caller, needed, context)
