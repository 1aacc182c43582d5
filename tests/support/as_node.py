"""Tries S3 with an instance's own rights, in an account whose instances never boot."""

import boto3
from botocore.exceptions import ClientError

_SESSION = boto3.Session()


def when_rented(cloud, action):
    """Returns a list that gets `action(s3, instance)` for each instance, which is then ended."""
    answers = []

    def interfere(call, perform):
        response = perform()
        for instance in cloud.ec2.alive() if call.operation == "RunInstances" else []:
            keys = {"aws_access_key_id": instance.id, "aws_secret_access_key": "secret"}
            s3 = _SESSION.client("s3", "us-east-1", endpoint_url=cloud.url, **keys)
            answers.append(action(s3, instance))
            cloud.ec2.end(instance)
        return response

    cloud.interfere = interfere
    return answers


def succeeds(operation, **request):
    try:
        operation(**request)
    except ClientError as error:
        assert error.response["Error"]["Code"] == "AccessDenied"
        return False
    return True
